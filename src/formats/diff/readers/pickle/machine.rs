//! The stack machine that a pickle is a program for. It only builds items.

use std::collections::HashMap;

use super::{ItemId, Pickle, PickleCall, PickleItem};
use crate::formats::{
    fault::{Malformed, ReadLimit, ReadResult, ensure},
    pickle_opcodes as op,
};

/// A checkpoint needs some 25 steps for each tensor.
const MOST_STEPS: usize = 8_000_000;
/// A global's name is copied from two strings that many globals could share, so it must be shorter than this.
const GLOBAL_NAME_LIMIT_BYTES: usize = 1024;
/// A longer tuple of arguments is not copied into its call, since many calls could share it.
const MOST_COPIED_ARGUMENTS: usize = 16;

pub fn run(bytes: &mut &[u8]) -> ReadResult<Pickle> {
    let mut machine = PickleMachine {
        bytes,
        items: Vec::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: HashMap::new(),
    };
    for _ in 0..MOST_STEPS {
        let opcode = machine.take(1)?[0];
        if opcode == op::STOP {
            let root = machine.pop()?;
            return Ok(Pickle { items: machine.items, root });
        }
        machine.step(opcode)?;
    }
    Err(ReadLimit::PickleSteps { most: MOST_STEPS }.into())
}

struct PickleMachine<'a, 'b> {
    /// The bytes that have not been read yet.
    bytes: &'a mut &'b [u8],
    items: Vec<PickleItem>,
    stack: Vec<ItemId>,
    /// The height of the stack at each open mark.
    marks: Vec<usize>,
    memo: HashMap<u64, ItemId>,
}

impl<'b> PickleMachine<'_, 'b> {
    fn step(&mut self, opcode: u8) -> ReadResult<()> {
        let item = match opcode {
            op::NONE => PickleItem::Constant("None"),
            op::NEWTRUE => PickleItem::Constant("True"),
            op::NEWFALSE => PickleItem::Constant("False"),
            op::BININT1 => PickleItem::Integer(self.take_unsigned(1)?.into()),
            op::BININT2 => PickleItem::Integer(self.take_unsigned(2)?.into()),
            op::BININT => PickleItem::Integer((self.take_unsigned(4)? as i32).into()),
            op::LONG1 => long_integer(self.take_counted(1)?),
            op::LONG4 => long_integer(self.take_counted(4)?),
            // A float is the one number that is big-endian.
            op::BINFLOAT => PickleItem::Float(f64::from_bits(self.take_unsigned(8)?.swap_bytes())),
            op::SHORT_BINUNICODE | op::SHORT_BINSTRING => text(self.take_counted(1)?),
            op::BINUNICODE | op::BINSTRING => text(self.take_counted(4)?),
            op::BINUNICODE8 => text(self.take_counted(8)?),
            op::SHORT_BINBYTES => PickleItem::Bytes(self.take_counted(1)?.into()),
            op::BINBYTES => PickleItem::Bytes(self.take_counted(4)?.into()),
            op::BINBYTES8 | op::BYTEARRAY8 => PickleItem::Bytes(self.take_counted(8)?.into()),
            op::EMPTY_TUPLE | op::EMPTY_LIST => PickleItem::Sequence(Vec::new()),
            op::TUPLE1 => PickleItem::Sequence(self.pop_many(1)?),
            op::TUPLE2 => PickleItem::Sequence(self.pop_many(2)?),
            op::TUPLE3 => PickleItem::Sequence(self.pop_many(3)?),
            op::TUPLE | op::LIST => PickleItem::Sequence(self.pop_to_mark()?),
            op::EMPTY_DICT => PickleItem::Dict(Vec::new()),
            op::EMPTY_SET => PickleItem::Set(Vec::new()),
            op::FROZENSET => PickleItem::Set(self.pop_to_mark()?),
            op::GLOBAL => PickleItem::Global(format!("{}.{}", self.take_line()?, self.take_line()?)),
            op::STACK_GLOBAL => self.pop_global()?,
            op::BINPERSID => PickleItem::Persistent(self.pop()?),
            op::REDUCE | op::NEWOBJ => self.pop_call()?,
            op::NEWOBJ_EX => self.pop_call_with_keywords()?,
            _ => return self.step_without_new_item(opcode),
        };
        self.stack.push(self.items.len());
        self.items.push(item);
        Ok(())
    }

    fn step_without_new_item(&mut self, opcode: u8) -> ReadResult<()> {
        match opcode {
            // The number of the protocol and the length of a frame change nothing.
            op::PROTO => _ = self.take(1)?,
            op::FRAME => _ = self.take(8)?,
            op::MARK => self.marks.push(self.stack.len()),
            op::POP => _ = self.pop()?,
            op::POP_MARK => _ = self.pop_to_mark()?,
            op::DUP => self.stack.push(self.top()?),
            op::BINPUT | op::LONG_BINPUT => {
                let key = self.take_unsigned(if opcode == op::BINPUT { 1 } else { 4 })?;
                self.memo.insert(key, self.top()?);
            }
            op::MEMOIZE => {
                let key = self.memo.len() as u64;
                self.memo.insert(key, self.top()?);
            }
            op::BINGET | op::LONG_BINGET => {
                let key = self.take_unsigned(if opcode == op::BINGET { 1 } else { 4 })?;
                let id = self.memo.get(&key).ok_or(Malformed::BrokenPickle)?;
                self.stack.push(*id);
            }
            op::APPEND | op::BUILD => {
                let more = self.pop_many(1)?;
                self.extend_top(opcode, more)?;
            }
            op::SETITEM => {
                let more = self.pop_many(2)?;
                self.extend_top(opcode, more)?;
            }
            op::APPENDS | op::SETITEMS | op::ADDITEMS => {
                let more = self.pop_to_mark()?;
                self.extend_top(opcode, more)?;
            }
            _ => return Err(Malformed::UnknownOpcode { opcode }.into()),
        }
        Ok(())
    }

    /// Adds items to the container or object on top of the stack, in the way that `opcode` says.
    fn extend_top(&mut self, opcode: u8, more: Vec<ItemId>) -> ReadResult<()> {
        let top = self.top()?;
        let are_pairs = more.len().is_multiple_of(2);
        let list = match (&mut self.items[top], opcode) {
            (PickleItem::Sequence(items), op::APPEND | op::APPENDS) => items,
            (PickleItem::Set(items), op::ADDITEMS) => items,
            (PickleItem::Dict(entries), op::SETITEM | op::SETITEMS) if are_pairs => entries,
            (PickleItem::Call(call), op::SETITEM | op::SETITEMS) if are_pairs => &mut call.entries,
            (PickleItem::Call(call), op::APPEND | op::APPENDS | op::ADDITEMS) => &mut call.appended,
            (PickleItem::Call(call), op::BUILD) => &mut call.states,
            _ => return Err(Malformed::BrokenPickle.into()),
        };
        list.extend(more);
        Ok(())
    }

    fn pop_global(&mut self) -> ReadResult<PickleItem> {
        let name = self.pop()?;
        let module = self.pop()?;
        let (PickleItem::Text(module), PickleItem::Text(name)) = (&self.items[module], &self.items[name])
        else {
            return Err(Malformed::BrokenPickle.into());
        };
        ensure(module.len() + name.len() < GLOBAL_NAME_LIMIT_BYTES, Malformed::BrokenPickle)?;
        Ok(PickleItem::Global(format!("{module}.{name}")))
    }

    fn pop_call(&mut self) -> ReadResult<PickleItem> {
        let tuple = self.pop()?;
        let callee = self.pop()?;
        let arguments = match &self.items[tuple] {
            PickleItem::Sequence(arguments) if arguments.len() <= MOST_COPIED_ARGUMENTS => arguments.clone(),
            _ => vec![tuple],
        };
        Ok(call(callee, arguments))
    }

    /// Pops a call whose two arguments are a tuple of positional ones and a dict of named ones.
    fn pop_call_with_keywords(&mut self) -> ReadResult<PickleItem> {
        let arguments = self.pop_many(2)?;
        Ok(call(self.pop()?, arguments))
    }

    fn take(&mut self, length: u64) -> ReadResult<&'b [u8]> {
        self.bytes.split_off(..length as usize).ok_or_else(|| Malformed::PickleCutShort.into())
    }

    /// Takes a little-endian number of `length` bytes.
    fn take_unsigned(&mut self, length: u64) -> ReadResult<u64> {
        Ok(self.take(length)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Takes a count that has `count_bytes` itself, and then that many bytes.
    fn take_counted(&mut self, count_bytes: u64) -> ReadResult<&'b [u8]> {
        let count = self.take_unsigned(count_bytes)?;
        self.take(count)
    }

    fn take_line(&mut self) -> ReadResult<String> {
        let length = memchr::memchr(b'\n', self.bytes).ok_or(Malformed::BrokenPickle)?;
        let line = self.take(length as u64 + 1)?;
        Ok(line[..length].escape_ascii().to_string())
    }

    fn top(&self) -> ReadResult<ItemId> {
        self.stack.last().copied().ok_or_else(|| Malformed::BrokenPickle.into())
    }

    fn pop(&mut self) -> ReadResult<ItemId> {
        self.stack.pop().ok_or_else(|| Malformed::BrokenPickle.into())
    }

    /// Pops `count` items, and returns them in the order in which they were pushed.
    fn pop_many(&mut self, count: usize) -> ReadResult<Vec<ItemId>> {
        let kept = self.stack.len().checked_sub(count).ok_or(Malformed::BrokenPickle)?;
        Ok(self.stack.split_off(kept))
    }

    fn pop_to_mark(&mut self) -> ReadResult<Vec<ItemId>> {
        let mark = self.marks.pop().ok_or(Malformed::BrokenPickle)?;
        ensure(mark <= self.stack.len(), Malformed::BrokenPickle)?;
        Ok(self.stack.split_off(mark))
    }
}

fn call(callee: ItemId, arguments: Vec<ItemId>) -> PickleItem {
    PickleItem::Call(Box::new(PickleCall { callee, arguments, ..PickleCall::default() }))
}

/// A string of Python 2 may hold any bytes.
fn text(bytes: &[u8]) -> PickleItem {
    match str::from_utf8(bytes) {
        Ok(text) => PickleItem::Text(text.to_owned()),
        Err(_) => PickleItem::Bytes(bytes.to_vec()),
    }
}

/// Reads a little-endian integer in two's complement. One that is too long for an `i128` is kept as bytes.
fn long_integer(bytes: &[u8]) -> PickleItem {
    if bytes.len() > size_of::<i128>() {
        return PickleItem::Bytes([b"integer ", bytes].concat());
    }
    let is_negative = bytes.last().is_some_and(|&last| last >= 0x80);
    let high_bits = if is_negative { -1 } else { 0 };
    PickleItem::Integer(bytes.iter().rfold(high_bits, |number, &byte| number << 8 | i128::from(byte)))
}
