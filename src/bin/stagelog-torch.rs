//! The torch worker: exact sums of doubles, on any device that libtorch has.
//!
//! Invariant: it does no floating-point arithmetic. Each double is cut into three integer digits, and digits
//! are added as integers. That is associative, so no order, thread count, rounding mode or fused operation
//! can change a result, and nothing overflows or underflows. The one rounding is left to stagelog.
//!
//! Checked by `tests/oracles/exact_means.py`.

#[path = "../host/arithmetic/wire.rs"]
mod wire;

use std::{
    error::Error,
    fs,
    io::{self, Write as _},
    process::ExitCode,
};

use tch::{Cuda, Device, Kind, Tensor};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const FRACTION_BITS: i64 = 52;
const DIGIT_BITS: i64 = wire::DIGIT_BITS as i64;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let served = match arguments.as_slice() {
        [protocol, device] if protocol == wire::PROTOCOL => find(device).and_then(serve),
        _ => Err("only the stagelog that it was built with can start this program".into()),
    };
    served.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn find(device: &str) -> Result<Device> {
    let Some(number) = device.strip_prefix("cuda:") else { return Ok(Device::Cpu) };
    match (number.parse::<u16>()?, Cuda::device_count()) {
        (number, count) if i64::from(number) < count => Ok(Device::Cuda(number.into())),
        _ if loaded("libtorch_cuda").is_none() => Err("its libtorch has no CUDA".into()),
        (_, count) => Err(format!("its libtorch can use {count} GPUs here").into()),
    }
}

/// The path of a library of this process.
fn loaded(name: &str) -> Option<String> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    paths.find(|path| path.contains(&format!("/{name}.so"))).map(str::to_owned)
}

fn serve(device: Device) -> Result<()> {
    let (mut questions, mut answers) = (io::stdin().lock(), io::stdout().lock());
    // A library may list a card, and yet have no kernels for it.
    sum(&[0], &[0], device)?;
    writeln!(answers, "{}", loaded("libtorch").unwrap_or_default())?;
    // The questions end when stagelog does.
    while let Ok(bits) = wire::receive(&mut questions) {
        let (lowest, digits) = sum(&bits, &wire::receive(&mut questions)?, device)?;
        wire::send(&mut answers, &[lowest])?;
        wire::send(&mut answers, &digits)?;
    }
    Ok(())
}

/// Answers a question of [`wire`].
fn sum(bits: &[i64], windows: &[i64], device: Device) -> Result<(i64, Vec<i64>)> {
    let count = windows.last().map_or(0, |last| last + 1);
    let upload = |list| Tensor::f_from_slice(list)?.f_to_device(device);
    let (significand, shift) = decode(&upload(bits)?)?;

    // Only the digits that some value touches are kept. A zero touches none, and may go anywhere.
    let position = shift.f_floor_divide_scalar(DIGIT_BITS)?;
    let highest = position.f_max()?.f_int64_value(&[])?;
    let position = position.f_masked_fill(&significand.f_eq(0)?, highest)?;
    let lowest = position.f_min()?.f_int64_value(&[])?;
    let width = highest - lowest + 3;

    let first = upload(windows)?.f_mul_scalar(width)?.f_add(&position)?.f_sub_scalar(lowest)?;
    let mut sums = Tensor::f_zeros([count * width], (Kind::Int64, device))?;
    for (step, digit) in (0..).zip(digits(&significand, &shift.f_remainder(DIGIT_BITS)?)?) {
        sums = sums.f_scatter_add(0, &first.f_add_scalar(step)?, &digit)?;
    }
    if sums.device() != device {
        return Err(format!("libtorch computed on {:?}", sums.device()).into());
    }
    Ok((lowest, sums.f_to_device(Device::Cpu)?.try_into()?))
}

/// Gives each double as `significand × 2^(shift − 1074)`.
fn decode(bits: &Tensor) -> Result<(Tensor, Tensor)> {
    let exponent = bits.f_bitwise_right_shift_tensor_scalar(FRACTION_BITS)?.f_bitwise_and(0x7ff)?;
    // 1, unless the value is subnormal.
    let leading = exponent.f_clamp_max(1)?;
    let fraction = bits.f_bitwise_and((1 << FRACTION_BITS) - 1)?;
    let magnitude = leading.f_bitwise_left_shift_tensor_scalar(FRACTION_BITS)?.f_add(&fraction)?;
    Ok((magnitude.f_mul(&bits.f_sign()?)?, exponent.f_sub(&leading)?))
}

/// The three digits of `significand × 2^offset`, which would not fit into 64 bits. The top one has the sign.
fn digits(significand: &Tensor, offset: &Tensor) -> Result<[Tensor; 3]> {
    let low_bits = offset.f_neg()?.f_add_scalar(DIGIT_BITS)?;
    let rest = significand.f_bitwise_right_shift(&low_bits)?;
    let low = significand.f_sub(&rest.f_bitwise_left_shift(&low_bits)?)?;
    Ok([
        low.f_bitwise_left_shift(offset)?,
        rest.f_bitwise_and((1 << DIGIT_BITS) - 1)?,
        rest.f_bitwise_right_shift_tensor_scalar(DIGIT_BITS)?,
    ])
}
