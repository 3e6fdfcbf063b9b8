//! Reads a Python pickle as data.
//!
//! Invariant: nothing is imported and nothing is called. A call in the pickle becomes an item that says
//! what would have been called, and with what.

use std::collections::HashMap;

use crate::formats::diff::fault::{Fault, OrMalformed as _, Reading, ensure};

/// A checkpoint needs some 25 for each tensor.
const MOST_STEPS: usize = 8_000_000;

/// An item's place in its pickle. Items may be shared, and may hold themselves.
pub type Id = usize;

pub enum Item {
    /// `None`, `True` or `False`.
    Constant(&'static str),
    Integer(i128),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    /// A list or a tuple.
    Sequence(Vec<Id>),
    Set(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// `module.name`.
    Global(String),
    /// Stands for something that is kept outside the pickle.
    Persistent(Id),
    Call(Box<Call>),
}

#[derive(Default)]
pub struct Call {
    pub callee: Id,
    pub arguments: Vec<Id>,
    pub states: Vec<Id>,
    pub appended: Vec<Id>,
    /// Keys and values in turn.
    pub entries: Vec<Id>,
}

pub struct Pickle {
    pub items: Vec<Item>,
    pub root: Id,
}

impl Pickle {
    /// Reads one pickle of protocol 2 to 5 off the start of `bytes`.
    pub fn read(bytes: &mut &[u8]) -> Reading<Self> {
        let (items, stack, marks, memo) = Default::default();
        let mut machine = Machine { bytes, items, stack, marks, memo };
        for _ in 0..MOST_STEPS {
            match machine.take(1)?[0] {
                b'.' => return Ok(Self { root: machine.pop()?, items: machine.items }),
                opcode => machine.step(opcode)?,
            }
        }
        Err(Fault::past_limit(format_args!("its pickle has more than {MOST_STEPS} steps")))
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Item::Sequence(items) = &self.items[id] { Some(items) } else { None }
    }

    /// A string, or the name of a global.
    pub fn text(&self, id: Id) -> Option<&str> {
        if let Item::Text(text) | Item::Global(text) = &self.items[id] { Some(text) } else { None }
    }

    pub fn count(&self, id: Id) -> Option<u64> {
        if let Item::Integer(number) = self.items[id] { number.try_into().ok() } else { None }
    }

    pub fn counts(&self, id: Id) -> Option<Vec<u64>> {
        self.sequence(id)?.iter().map(|&id| self.count(id)).collect()
    }

    /// With the name of what is called.
    pub fn call(&self, id: Id) -> Option<(&str, &Call)> {
        let Item::Call(call) = &self.items[id] else { return None };
        let Item::Global(name) = &self.items[call.callee] else { return None };
        Some((name, call))
    }
}

struct Machine<'a, 'b> {
    bytes: &'a mut &'b [u8],
    items: Vec<Item>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

const BROKEN: &str = "its pickle is broken";

impl<'b> Machine<'_, 'b> {
    /// The opcodes are those of Python's `pickletools`.
    fn step(&mut self, opcode: u8) -> Reading<()> {
        let item = match opcode {
            b'N' => Item::Constant("None"),
            0x88 => Item::Constant("True"),
            0x89 => Item::Constant("False"),
            b'K' => Item::Integer(self.unsigned(1)?.into()),
            b'M' => Item::Integer(self.unsigned(2)?.into()),
            b'J' => Item::Integer((self.unsigned(4)? as i32).into()),
            0x8a => integer(self.counted(1)?),
            0x8b => integer(self.counted(4)?),
            b'G' => Item::Float(f64::from_bits(self.unsigned(8)?.swap_bytes())),
            0x8c | b'U' => text(self.counted(1)?),
            b'X' | b'T' => text(self.counted(4)?),
            0x8d => text(self.counted(8)?),
            b'C' => Item::Bytes(self.counted(1)?.into()),
            b'B' => Item::Bytes(self.counted(4)?.into()),
            0x8e | 0x96 => Item::Bytes(self.counted(8)?.into()),
            b')' | b']' => Item::Sequence(Vec::new()),
            0x85..=0x87 => Item::Sequence(self.last((opcode - 0x84).into())?),
            b't' | b'l' => Item::Sequence(self.marked()?),
            b'}' => Item::Dict(Vec::new()),
            0x8f => Item::Set(Vec::new()),
            0x91 => Item::Set(self.marked()?),
            b'c' => Item::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => match self.last(2)?.iter().map(|&id| &self.items[id]).collect::<Vec<_>>()[..] {
                [Item::Text(module), Item::Text(name)] if module.len() + name.len() < 1024 => {
                    Item::Global(format!("{module}.{name}"))
                }
                _ => return Err(Fault::malformed(BROKEN)),
            },
            b'Q' => Item::Persistent(self.pop()?),
            b'R' | 0x81 | 0x92 => {
                let parts = self.last(if opcode == 0x92 { 3 } else { 2 })?;
                let arguments = match &self.items[parts[1]] {
                    // A long list is not copied: many calls could share it.
                    Item::Sequence(arguments) if parts.len() == 2 && arguments.len() <= 16 => {
                        arguments.clone()
                    }
                    _ => parts[1..].to_vec(),
                };
                Item::Call(Call { callee: parts[0], arguments, ..Call::default() }.into())
            }
            _ => return self.rearrange(opcode),
        };
        self.stack.push(self.items.len());
        self.items.push(item);
        Ok(())
    }

    /// The opcodes that make no new item.
    fn rearrange(&mut self, opcode: u8) -> Reading<()> {
        match opcode {
            0x80 => drop(self.take(1)?),
            0x95 => drop(self.take(8)?),
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.pop()?),
            b'1' => drop(self.marked()?),
            b'2' => self.stack.push(self.top()?),
            b'q' | b'r' | 0x94 => {
                let key = if opcode == 0x94 {
                    self.memo.len() as u64
                } else {
                    self.unsigned(if opcode == b'q' { 1 } else { 4 })?
                };
                self.memo.insert(key, self.top()?);
            }
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).or_malformed(BROKEN)?);
            }
            b'a' | b'b' | b's' | b'e' | b'u' | 0x90 => {
                let more = match opcode {
                    b'a' | b'b' => self.last(1),
                    b's' => self.last(2),
                    _ => self.marked(),
                }?;
                let top = self.top()?;
                let list = match (&mut self.items[top], opcode) {
                    (Item::Sequence(list), b'a' | b'e') | (Item::Set(list), 0x90) => list,
                    (Item::Dict(list), b's' | b'u') if more.len() % 2 == 0 => list,
                    (Item::Call(call), b's' | b'u') if more.len() % 2 == 0 => &mut call.entries,
                    (Item::Call(call), b'a' | b'e' | 0x90) => &mut call.appended,
                    (Item::Call(call), b'b') => &mut call.states,
                    _ => return Err(Fault::malformed(BROKEN)),
                };
                list.extend(more);
            }
            _ => {
                return Err(Fault::malformed(format_args!(
                    "its pickle has the unknown opcode {opcode:#04x}"
                )));
            }
        }
        Ok(())
    }

    fn take(&mut self, length: u64) -> Reading<&'b [u8]> {
        self.bytes.split_off(..length as usize).or_malformed("its pickle is cut short, or longer than 64 MiB")
    }

    fn unsigned(&mut self, length: u64) -> Reading<u64> {
        Ok(self.take(length)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn counted(&mut self, length: u64) -> Reading<&'b [u8]> {
        let count = self.unsigned(length)?;
        self.take(count)
    }

    fn line(&mut self) -> Reading<String> {
        let length = memchr::memchr(b'\n', self.bytes).or_malformed(BROKEN)?;
        Ok(self.take(length as u64 + 1)?[..length].escape_ascii().to_string())
    }

    fn top(&self) -> Reading<Id> {
        self.stack.last().copied().or_malformed(BROKEN)
    }

    fn pop(&mut self) -> Reading<Id> {
        self.stack.pop().or_malformed(BROKEN)
    }

    fn last(&mut self, count: usize) -> Reading<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).or_malformed(BROKEN)?))
    }

    fn marked(&mut self) -> Reading<Vec<Id>> {
        let mark = self.marks.pop().or_malformed(BROKEN)?;
        ensure(mark <= self.stack.len(), BROKEN).map(|()| self.stack.split_off(mark))
    }
}

fn text(bytes: &[u8]) -> Item {
    str::from_utf8(bytes).map_or_else(|_| Item::Bytes(bytes.into()), |text| Item::Text(text.into()))
}

/// Little-endian, in two's complement.
fn integer(bytes: &[u8]) -> Item {
    let sign = if bytes.last().is_some_and(|&last| last >= 0x80) { -1 } else { 0 };
    match bytes.len() {
        ..=16 => Item::Integer(bytes.iter().rfold(sign, |number, &byte| number << 8 | i128::from(byte))),
        _ => Item::Bytes([b"integer ", bytes].concat()),
    }
}
