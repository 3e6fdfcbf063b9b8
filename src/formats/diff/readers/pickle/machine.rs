//! The stack machine that a pickle is a program for. It only builds items.

use std::{collections::HashMap, mem};

use super::{
    ItemId, Pickle, PickleCall, PickleItem, PickleSource, lines,
    numpy_type::{JoblibArray, PickledType},
};
use crate::formats::{
    diff::{readers::records, version::V2},
    fault::{Malformed, ReadLimit, ReadResult, ensure},
    pickle_opcodes as op,
};

/// A checkpoint needs some 25 steps for each tensor.
const MOST_STEPS: usize = 8_000_000;
/// A global's name is copied from two strings that many globals could share, so it must be shorter than this.
const GLOBAL_NAME_LIMIT_BYTES: usize = 1024;
/// A longer tuple of arguments is not copied into its call, since many calls could share it.
const MOST_COPIED_ARGUMENTS: usize = 16;
/// From version 2, longer strings of bytes are left in the file. They are mostly the elements of arrays.
const LONGEST_COPIED_BYTES: u64 = 256;

pub fn run(source: &mut PickleSource) -> ReadResult<Pickle> {
    let pickle = Pickle { items: Vec::new(), root: 0, version: source.version };
    let mut machine = PickleMachine {
        source,
        pickle,
        stack: Vec::new(),
        marks: Vec::new(),
        memo: HashMap::new(),
        steps: 0,
        is_in_array: false,
    };
    machine.pickle.root = machine.run_to_stop()?;
    Ok(machine.pickle)
}

struct PickleMachine<'a> {
    source: &'a mut PickleSource,
    /// It has the items so far, and no root yet.
    pickle: Pickle,
    stack: Vec<ItemId>,
    /// The height of the stack at each open mark.
    marks: Vec<usize>,
    memo: HashMap<u64, ItemId>,
    steps: usize,
    /// Whether the pickle of one of joblib's arrays of objects is being read.
    is_in_array: bool,
}

impl PickleMachine<'_> {
    fn run_to_stop(&mut self) -> ReadResult<ItemId> {
        while self.steps < MOST_STEPS {
            self.steps += 1;
            let opcode = self.source.take_unsigned(1)? as u8;
            if opcode == op::STOP {
                return self.pop();
            }
            self.step(opcode)?;
        }
        Err(ReadLimit::PickleSteps { most: MOST_STEPS }.into())
    }

    fn step(&mut self, opcode: u8) -> ReadResult<()> {
        let item = match opcode {
            op::NONE => PickleItem::Constant("None"),
            op::NEWTRUE => PickleItem::Constant("True"),
            op::NEWFALSE => PickleItem::Constant("False"),
            op::BININT1 => PickleItem::Integer(self.source.take_unsigned(1)?.into()),
            op::BININT2 => PickleItem::Integer(self.source.take_unsigned(2)?.into()),
            op::BININT => PickleItem::Integer((self.source.take_unsigned(4)? as i32).into()),
            op::LONG1 => long_integer(&self.source.take_counted(1)?),
            op::LONG4 => long_integer(&self.source.take_counted(4)?),
            // A float is the one number that is big-endian.
            op::BINFLOAT => PickleItem::Float(f64::from_bits(self.source.take_unsigned(8)?.swap_bytes())),
            op::SHORT_BINUNICODE | op::SHORT_BINSTRING => text(&self.source.take_counted(1)?),
            op::BINUNICODE | op::BINSTRING => text(&self.source.take_counted(4)?),
            op::BINUNICODE8 => text(&self.source.take_counted(8)?),
            op::SHORT_BINBYTES => self.take_bytes(1)?,
            op::BINBYTES => self.take_bytes(4)?,
            op::BINBYTES8 | op::BYTEARRAY8 => self.take_bytes(8)?,
            op::EMPTY_TUPLE | op::EMPTY_LIST => PickleItem::Sequence(Vec::new()),
            op::TUPLE1 => PickleItem::Sequence(self.pop_many(1)?),
            op::TUPLE2 => PickleItem::Sequence(self.pop_many(2)?),
            op::TUPLE3 => PickleItem::Sequence(self.pop_many(3)?),
            op::TUPLE | op::LIST => PickleItem::Sequence(self.pop_to_mark()?),
            op::EMPTY_DICT => PickleItem::Dict(Vec::new()),
            op::EMPTY_SET => PickleItem::Set(Vec::new()),
            op::FROZENSET => PickleItem::Set(self.pop_to_mark()?),
            op::GLOBAL => self.take_global()?,
            op::STACK_GLOBAL => self.pop_global()?,
            op::BINPERSID => PickleItem::Persistent(self.pop()?),
            op::REDUCE | op::NEWOBJ => self.pop_call()?,
            op::NEWOBJ_EX => self.pop_call_with_keywords()?,
            _ => return self.step_without_new_item(opcode),
        };
        let id = self.add(item);
        self.stack.push(id);
        Ok(())
    }

    fn step_without_new_item(&mut self, opcode: u8) -> ReadResult<()> {
        match opcode {
            // The number of the protocol and the length of a frame change nothing.
            op::PROTO => _ = self.source.take_unsigned(1)?,
            op::FRAME => _ = self.source.take_unsigned(8)?,
            op::MARK => self.marks.push(self.stack.len()),
            op::POP => _ = self.pop()?,
            op::POP_MARK => _ = self.pop_to_mark()?,
            op::DUP => self.stack.push(self.top()?),
            op::BINPUT | op::LONG_BINPUT => {
                let key = self.source.take_unsigned(if opcode == op::BINPUT { 1 } else { 4 })?;
                self.memo.insert(key, self.top()?);
            }
            op::MEMOIZE => {
                let key = self.memo.len() as u64;
                self.memo.insert(key, self.top()?);
            }
            op::BINGET | op::LONG_BINGET => {
                let key = self.source.take_unsigned(if opcode == op::BINGET { 1 } else { 4 })?;
                let id = self.memo.get(&key).ok_or(Malformed::BrokenPickle)?;
                self.stack.push(*id);
            }
            op::APPEND | op::BUILD => {
                let more = self.pop_many(1)?;
                self.extend_top(opcode, more)?;
                if opcode == op::BUILD && self.pickle.version >= V2 && !self.is_in_array {
                    self.take_joblib_array()?;
                }
            }
            op::SETITEM => {
                let more = self.pop_many(2)?;
                self.extend_top(opcode, more)?;
            }
            op::APPENDS | op::SETITEMS | op::ADDITEMS => {
                let more = self.pop_to_mark()?;
                self.extend_top(opcode, more)?;
            }
            _ if self.pickle.version >= V2 => return self.step_of_early_protocol(opcode),
            _ => return Err(Malformed::UnknownOpcode { opcode }.into()),
        }
        Ok(())
    }

    /// Takes a step that only protocols 0 and 1 have.
    fn step_of_early_protocol(&mut self, opcode: u8) -> ReadResult<()> {
        let item = match opcode {
            op::INT | op::LONG => self.take_parsed(lines::integer)?,
            op::FLOAT => PickleItem::Float(self.take_parsed(lines::number)?),
            op::STRING => text(&self.take_parsed(lines::string)?),
            op::UNICODE => PickleItem::Text(self.take_parsed(lines::unicode)?),
            op::DICT => {
                let entries = self.pop_to_mark()?;
                ensure(entries.len().is_multiple_of(2), Malformed::BrokenPickle)?;
                PickleItem::Dict(entries)
            }
            op::INST => {
                let class = self.take_global()?;
                call(self.add(class), self.pop_to_mark()?)
            }
            op::OBJ => {
                let items = self.pop_to_mark()?;
                let (&class, arguments) = items.split_first().ok_or(Malformed::BrokenPickle)?;
                call(class, arguments.to_vec())
            }
            op::PUT => {
                let key = self.take_parsed(lines::number)?;
                self.memo.insert(key, self.top()?);
                return Ok(());
            }
            op::GET => {
                let key = self.take_parsed(lines::number)?;
                self.stack.push(*self.memo.get(&key).ok_or(Malformed::BrokenPickle)?);
                return Ok(());
            }
            _ => return Err(Malformed::UnknownOpcode { opcode }.into()),
        };
        let id = self.add(item);
        self.stack.push(id);
        Ok(())
    }

    /// If joblib's wrapper of an array has just been given its state, takes the array that follows it in the file.
    fn take_joblib_array(&mut self) -> ReadResult<()> {
        let Some(array) = JoblibArray::of(&self.pickle, self.top()?) else { return Ok(()) };
        let element_type = PickledType::of(&self.pickle, array.dtype).ok_or(Malformed::UnknownArraySize)?;
        let data = if element_type.has_objects() {
            // An array of objects is a whole pickle, with a stack and a memo of its own.
            let stack = mem::take(&mut self.stack);
            let marks = mem::take(&mut self.marks);
            let memo = mem::take(&mut self.memo);
            self.is_in_array = true;
            let root = self.run_to_stop()?;
            self.is_in_array = false;
            self.stack = stack;
            self.marks = marks;
            self.memo = memo;
            root
        } else {
            let descr = element_type.descr().ok_or(Malformed::UnknownArraySize)?;
            let length = records::array_bytes(&descr, &array.shape).ok_or(Malformed::UnknownArraySize)?;
            if array.is_aligned {
                self.source.take_counted(1)?;
            }
            let bytes = self.source.leave(length)?;
            self.add(PickleItem::LongBytes(bytes))
        };
        self.extend_top(op::APPEND, vec![data])
    }

    /// Adds items to the container or object on top of the stack, in the way that `opcode` says.
    fn extend_top(&mut self, opcode: u8, more: Vec<ItemId>) -> ReadResult<()> {
        let top = self.top()?;
        let are_pairs = more.len().is_multiple_of(2);
        let list = match (&mut self.pickle.items[top], opcode) {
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
        let (PickleItem::Text(module), PickleItem::Text(name)) =
            (&self.pickle.items[module], &self.pickle.items[name])
        else {
            return Err(Malformed::BrokenPickle.into());
        };
        ensure(module.len() + name.len() < GLOBAL_NAME_LIMIT_BYTES, Malformed::BrokenPickle)?;
        Ok(PickleItem::Global(format!("{module}.{name}")))
    }

    fn pop_call(&mut self) -> ReadResult<PickleItem> {
        let tuple = self.pop()?;
        let callee = self.pop()?;
        let arguments = match &self.pickle.items[tuple] {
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

    /// Takes a count that has `count_bytes` itself, and then that many bytes.
    fn take_bytes(&mut self, count_bytes: u64) -> ReadResult<PickleItem> {
        let count = self.source.take_unsigned(count_bytes)?;
        if self.pickle.version >= V2 && count > LONGEST_COPIED_BYTES {
            return Ok(PickleItem::LongBytes(self.source.leave(count)?));
        }
        Ok(PickleItem::Bytes(self.source.take(count)?))
    }

    fn take_global(&mut self) -> ReadResult<PickleItem> {
        let module = self.source.take_line()?;
        let name = self.source.take_line()?;
        Ok(PickleItem::Global(format!("{}.{}", module.escape_ascii(), name.escape_ascii())))
    }

    /// Takes a line, which `parse` must be able to read.
    fn take_parsed<T>(&mut self, parse: fn(&[u8]) -> Option<T>) -> ReadResult<T> {
        parse(&self.source.take_line()?).ok_or_else(|| Malformed::BrokenPickle.into())
    }

    fn add(&mut self, item: PickleItem) -> ItemId {
        self.pickle.items.push(item);
        self.pickle.items.len() - 1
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
