//! Addresses and lists of blocks, from Python's numbers.

use crate::call::invalid;
use kvferry::{Block, LocalAddr, RemoteAddr, Span};
use pyo3::{
    exceptions::{PyMemoryError, PyOverflowError, PyTypeError},
    prelude::*,
    types::{PyBytes, PyList, PyMemoryView, PyTuple},
};

/// An address or a length. As in Mooncake, a number out of range is a `TypeError`.
#[derive(Clone, Copy)]
pub(crate) struct Word(pub(crate) u64);

impl FromPyObject<'_, '_> for Word {
    type Error = PyErr;

    fn extract(number: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        // Python converts to a signed number several times faster.
        if let Ok(small @ 0..) = number.extract::<i64>() {
            return Ok(Self(small.cast_unsigned()));
        }
        number.extract().map(Self).map_err(|error: PyErr| {
            if error.is_instance_of::<PyOverflowError>(number.py()) {
                out_of_range()
            } else {
                error
            }
        })
    }
}

impl Word {
    pub(crate) fn to_usize(self) -> usize {
        self.0.try_into().unwrap_or(usize::MAX)
    }
}

fn out_of_range() -> PyErr {
    PyTypeError::new_err("an address or a length must be from 0 to 2**64 - 1")
}

/// A sequence of [`Word`]s.
pub(crate) struct Words(pub(crate) Vec<Word>);

impl FromPyObject<'_, '_> for Words {
    type Error = PyErr;

    fn extract(sequence: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        // A `range` can claim any length, and a failed allocation would abort the process.
        let mut words = Vec::new();
        let room = words.try_reserve_exact(sequence.len()?);
        room.map_err(|_| PyMemoryError::new_err("the sequence is too long"))?;
        // A list is read without an iterator object, whose cost shows in a small transfer.
        let Ok(list) = sequence.cast_exact::<PyList>() else {
            if !sequence.is_instance_of::<PyTuple>() && extend_from_array(&mut words, &sequence)? {
                return Ok(Self(words));
            }
            drop(words);
            return sequence.extract().map(Self);
        };
        for number in list.iter() {
            words.push(number.extract()?);
        }
        Ok(Self(words))
    }
}

/// Reads an array of 4-byte or 8-byte integers without a Python object for each. Gives false for
/// anything else.
fn extend_from_array(words: &mut Vec<Word>, array: &Bound<'_, PyAny>) -> PyResult<bool> {
    let Ok(view) = PyMemoryView::from(array) else { return Ok(false) };
    let format: String = view.getattr("format")?.extract()?;
    let is_signed = match format.trim_start_matches(['@', '=']) {
        _ if view.getattr("ndim")?.extract::<usize>()? != 1 => return Ok(false),
        "i" | "l" | "q" => true,
        "I" | "L" | "Q" => false,
        _ => return Ok(false),
    };
    let (item_len, copy) =
        (view.getattr("itemsize")?.extract::<u32>()?, view.call_method0("tobytes")?);
    let bytes = copy.cast::<PyBytes>()?.as_bytes();
    if item_len == u64::BITS / 8 {
        words.extend(bytes.as_chunks().0.iter().map(|&it| Word(u64::from_ne_bytes(it))));
    } else {
        words.extend(bytes.as_chunks().0.iter().map(|&it| Word(u32::from_ne_bytes(it).into())));
    }
    let has_top_bit = words.iter().fold(0, |bits, word| bits | word.0) >> (8 * item_len - 1) > 0;
    if is_signed && has_top_bit { Err(out_of_range()) } else { Ok(true) }
}

pub(crate) fn spans(
    py: Python<'_>,
    Words(starts): Words,
    Words(lens): Words,
) -> PyResult<Vec<Span>> {
    pair_up(py, (starts.len(), "addresses"), (lens.len(), "lengths"))?;
    Ok(starts.iter().zip(lens).map(|(start, len)| Span::new(start.0, len.0)).collect())
}

pub(crate) fn pair_up(
    py: Python<'_>,
    (a, these): (usize, &str),
    (b, those): (usize, &str),
) -> PyResult<()> {
    if a == b {
        Ok(())
    } else {
        Err(invalid(py, format!("{a} {these} and {b} {those} do not pair up")))
    }
}

#[pyclass(frozen, module = "kvferry._native")]
pub(crate) struct Blocks(pub(crate) Vec<Block>);

#[pymethods]
impl Blocks {
    #[new]
    pub(crate) fn new(py: Python<'_>, local: Words, remote: Words, lens: Words) -> PyResult<Self> {
        let (Words(local), Words(remote), Words(lens)) = (local, remote, lens);
        let (a, b, c) = (local.len(), remote.len(), lens.len());
        if a != b || a != c {
            let message = format!("{a} buffers, {b} peer addresses and {c} lengths do not pair up");
            return Err(invalid(py, message));
        }
        let triples = local.into_iter().zip(remote).zip(lens);
        Ok(Self(triples.map(|((local, remote), len)| block(local.0, remote.0, len.0)).collect()))
    }

    /// Makes blocks from triples of a local offset, a remote offset and a length, each checked
    /// against the `local_len` bytes at `local`.
    #[staticmethod]
    fn at_offsets(
        local: Word,
        local_len: Word,
        remote: Word,
        triples: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let place = |(index, triple): (usize, PyResult<Bound<'_, PyAny>>)| {
            let [Word(here), Word(there), Word(len)] = triple?.extract()?;
            if here.checked_add(len).is_none_or(|end| end > local_len.0) {
                let message = format!(
                    "block {index}, {len} bytes at offset {here}, exceeds the buffer's {}",
                    local_len.0
                );
                return Err(invalid(triples.py(), message));
            }
            // The engine refuses a block that starts at the very end of the address space.
            Ok(block(local.0.saturating_add(here), remote.0.saturating_add(there), len))
        };
        triples.try_iter()?.enumerate().map(place).collect::<PyResult<_>>().map(Self)
    }
}

fn block(local: u64, remote: u64, len: u64) -> Block {
    Block { local: LocalAddr(local), remote: RemoteAddr(remote), len }
}
