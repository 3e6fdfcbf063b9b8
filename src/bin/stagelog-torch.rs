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

type TorchResult<T> = Result<T, Box<dyn Error>>;

const FRACTION_BITS: i64 = 52;
const DIGIT_BITS: i64 = wire::DIGIT_BITS as i64;

/// Each double is cut into this many digits.
const DIGITS_PER_VALUE: i64 = 3;

/// The answer to one question of [`wire`].
struct WindowSums {
    /// The position of the first digit of each window.
    lowest: i64,
    digits: Vec<i64>,
}

/// Doubles, each as `significand × 2^(shift − 1074)`.
struct DecodedDoubles {
    significand: Tensor,
    shift: Tensor,
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> TorchResult<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.as_slice() {
        [protocol, device] if protocol == wire::PROTOCOL => serve(find_device(device)?),
        _ => Err("only the stagelog that it was built with can start this program".into()),
    }
}

/// Finds the device that is named `cpu` or `cuda:N`. The caller has refused every other name.
fn find_device(name: &str) -> TorchResult<Device> {
    let Some(number) = name.strip_prefix("cuda:") else { return Ok(Device::Cpu) };
    let number: u16 = number.parse()?;
    let count = Cuda::device_count();
    if i64::from(number) < count {
        return Ok(Device::Cuda(number.into()));
    }
    if loaded_library("libtorch_cuda").is_none() {
        return Err("its libtorch has no CUDA".into());
    }
    Err(format!("its libtorch can use {count} GPUs here").into())
}

/// Returns the path of the shared library with this name, if this process has loaded it.
fn loaded_library(name: &str) -> Option<String> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let wanted = format!("/{name}.so");
    for line in maps.lines() {
        // The path is the last column, and no other column has a slash.
        let Some(start) = line.find('/') else { continue };
        let path = &line[start..];
        if path.contains(&wanted) {
            return Some(path.to_owned());
        }
    }
    None
}

fn serve(device: Device) -> TorchResult<()> {
    let mut questions = io::stdin().lock();
    let mut answers = io::stdout().lock();
    // A library may list a card, and yet have no kernels for it. So one sum is tried before anything is promised.
    sum(&[0], &[0], device)?;
    writeln!(answers, "{}", loaded_library("libtorch").unwrap_or_default())?;
    // The questions end when stagelog does.
    while let Ok(bits) = wire::receive(&mut questions) {
        let windows = wire::receive(&mut questions)?;
        let sums = sum(&bits, &windows, device)?;
        wire::send(&mut answers, &[sums.lowest])?;
        wire::send(&mut answers, &sums.digits)?;
    }
    Ok(())
}

/// Answers a question of [`wire`].
fn sum(bits: &[i64], windows: &[i64], device: Device) -> TorchResult<WindowSums> {
    let window_count = windows.last().map_or(0, |last| last + 1);
    let upload = |list| Tensor::f_from_slice(list)?.f_to_device(device);
    let DecodedDoubles { significand, shift } = decode(&upload(bits)?)?;

    // Only the digits that some value touches are kept. A zero touches none, and may go anywhere.
    let position = shift.f_floor_divide_scalar(DIGIT_BITS)?;
    let highest = position.f_max()?.f_int64_value(&[])?;
    let position = position.f_masked_fill(&significand.f_eq(0)?, highest)?;
    let lowest = position.f_min()?.f_int64_value(&[])?;
    let width = highest - lowest + DIGITS_PER_VALUE;

    // The sums are one flat list, with `width` digits for each window. `first` is where each value's lowest digit
    // goes in that list.
    let first = upload(windows)?.f_mul_scalar(width)?.f_add(&position)?.f_sub_scalar(lowest)?;
    let mut sums = Tensor::f_zeros([window_count * width], (Kind::Int64, device))?;
    let offset = shift.f_remainder(DIGIT_BITS)?;
    for (step, digit) in (0..).zip(digits(&significand, &offset)?) {
        sums = sums.f_scatter_add(0, &first.f_add_scalar(step)?, &digit)?;
    }
    if sums.device() != device {
        return Err(format!("libtorch computed on {:?}", sums.device()).into());
    }
    Ok(WindowSums { lowest, digits: sums.f_to_device(Device::Cpu)?.try_into()? })
}

/// Takes doubles apart, given their bits.
fn decode(bits: &Tensor) -> TorchResult<DecodedDoubles> {
    let exponent = bits.f_bitwise_right_shift_tensor_scalar(FRACTION_BITS)?.f_bitwise_and(0x7ff)?;
    // The leading bit is 1, unless the value is subnormal.
    let leading = exponent.f_clamp_max(1)?;
    let fraction = bits.f_bitwise_and((1 << FRACTION_BITS) - 1)?;
    let magnitude = leading.f_bitwise_left_shift_tensor_scalar(FRACTION_BITS)?.f_add(&fraction)?;
    Ok(DecodedDoubles { significand: magnitude.f_mul(&bits.f_sign()?)?, shift: exponent.f_sub(&leading)? })
}

/// Returns the three digits of `significand × 2^offset`, the lowest first. That product would not fit into 64 bits.
/// The top digit has the sign.
fn digits(significand: &Tensor, offset: &Tensor) -> TorchResult<[Tensor; 3]> {
    let low_bits = offset.f_neg()?.f_add_scalar(DIGIT_BITS)?;
    let rest = significand.f_bitwise_right_shift(&low_bits)?;
    let low = significand.f_sub(&rest.f_bitwise_left_shift(&low_bits)?)?;
    Ok([
        low.f_bitwise_left_shift(offset)?,
        rest.f_bitwise_and((1 << DIGIT_BITS) - 1)?,
        rest.f_bitwise_right_shift_tensor_scalar(DIGIT_BITS)?,
    ])
}
