//! Opens the formats in which libraries other than NumPy, ONNX and `torch.save` keep their models.

pub mod gguf;
pub mod hdf5;
pub mod keras;
pub mod pt2;
pub mod ubjson;
