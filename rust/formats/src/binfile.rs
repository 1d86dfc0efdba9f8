//! BinFile: `key=value` lines, then the tensor's bytes as they lie on the device.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::str::FromStr;

use ar_core::{DType, Error, Format, HostBuffer, Result, TensorDesc, bail, ensure, shape_from};

use crate::files::PendingFile;

/// Real headers have about 120 bytes.
const MAX_HEADER_BYTES: usize = 16 << 10;
const LOGICAL_DIMS: &str = "logical_dims";
const LAST_LINE: &[u8] = b"$End=1\n";

/// The lines that come before the payload.
pub fn header(desc: &TensorDesc) -> String {
    let (bytes, format, dtype) = (desc.bytes(), desc.format().0, desc.dtype().code());
    let list = |dims: &[usize]| dims.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    // The vendor's writers lose this, and their readers pass over keys that they do not know.
    let logical = desc.logical_shape().filter(|_| !desc.format().is_plain());
    let logical =
        logical.map_or_else(String::new, |dims| format!("{LOGICAL_DIMS}={}\n", list(dims)));
    let dims = list(desc.shape());
    format!(
        "$Version=1.0\n$Object.Count=1\n$Object.Length={bytes}\nformat={format}\ndtype={dtype}\n\
         dims={dims}\n{logical}$Object.data=0,{bytes}\n$End=1\n"
    )
}

/// Writes one tensor. An old file of that name is replaced in one step.
pub fn save(path: &Path, desc: &TensorDesc, payload: &[u8]) -> Result<()> {
    ensure!(payload.len() == desc.bytes(), "{} bytes are not a {desc}", payload.len());
    let write = |path| PendingFile::holding(path, &[header(desc).as_bytes(), payload])?.replace();
    if fs::symlink_metadata(path).is_err() {
        return write(path);
    }
    // Renaming over a symbolic link or a device would replace the link or the device itself.
    let resolved = fs::canonicalize(path).map_err(|cause| Error::io("write", path, cause))?;
    if !resolved.is_file() {
        return Err(Error::io("write", path, "it is not a regular file"));
    }
    write(&resolved)
}

pub fn load(path: &Path) -> Result<(TensorDesc, HostBuffer)> {
    let read = || -> Result<_> {
        // Opening a pipe would wait for a writer.
        ensure!(fs::metadata(path).map_err(Error::new)?.is_file(), "it is not a regular file");
        let file = File::open(path).map_err(Error::new)?;
        let file_len = file.metadata().map_err(Error::new)?.len() as usize;
        let mut start = Vec::with_capacity(MAX_HEADER_BYTES);
        (&file).take(MAX_HEADER_BYTES as u64).read_to_end(&mut start).map_err(Error::new)?;
        let (desc, offset) = parse_header(&start, file_len)?;
        let mut payload = HostBuffer::zeroed(desc.bytes())?;
        file.read_exact_at(&mut payload, offset as u64).map_err(Error::new)?;
        Ok((desc, payload))
    };
    read().map_err(|error| error.within(format_args!("cannot read {}", path.display())))
}

fn number<T: FromStr>(key: &str, text: &str) -> Result<T> {
    text.parse().map_err(|_| Error::new(format_args!("{key} holds {text:?}, expected a number")))
}

/// From a file's first bytes and its length: the tensor, and where in the file its bytes start.
pub fn parse_header(start: &[u8], file_len: usize) -> Result<(TensorDesc, usize)> {
    let Some(end) = start.windows(LAST_LINE.len()).position(|line| line == LAST_LINE) else {
        bail!("it is not a BinFile: its first {MAX_HEADER_BYTES} bytes have no line $End=1");
    };
    let text = String::from_utf8_lossy(&start[..end]);
    let field =
        |key: &str| text.split('\n').find_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    let required = |key| field(key).ok_or_else(|| Error::new(format!("its header has no {key}")));

    let code = number("dtype", required("dtype")?)?;
    let dtype = DType::from_code(code).ok_or_else(|| {
        Error::unsupported(format_args!("its dtype, number {code}, has no NumPy counterpart"))
    })?;
    let list = |key: &str, text: &str| -> Result<Vec<usize>> {
        text.split_terminator(',').map(|dim| number(key, dim)).collect()
    };
    let logical = field(LOGICAL_DIMS).map(|text| shape_from(list(LOGICAL_DIMS, text)?));
    let format =
        field("format").map_or(Ok(Format::ND), |code| number("format", code).map(Format))?;
    let desc = TensorDesc::new(dtype, &list("dims", required("dims")?)?)?
        .in_format(format, logical.transpose()?);

    let payload_start = end + LAST_LINE.len();
    let present = file_len.saturating_sub(payload_start);
    let declared = field("$Object.Length").map_or(Ok(present), |n| number("$Object.Length", n))?;
    ensure!(
        present >= declared,
        "it is cut short: {present} of {declared} payload bytes are there"
    );
    if present > declared {
        return Err(Error::unsupported(format_args!(
            "{} more bytes follow its tensor, as when a second record has been appended",
            present - declared
        )));
    }
    let (offset, len): (usize, usize) = match field("$Object.data").map(|span| span.split_once(','))
    {
        Some(Some((offset, len))) => {
            (number("$Object.data", offset)?, number("$Object.data", len)?)
        }
        Some(None) => bail!("$Object.data is not of the form offset,length"),
        None if declared == 0 && desc.bytes() > 0 => {
            return Err(Error::unsupported(format_args!("it describes a {desc} but has no data")));
        }
        None => (0, declared),
    };
    ensure!(
        offset.checked_add(len).is_some_and(|end| end <= declared),
        "its data, {len} bytes at {offset}, lies outside its payload of {declared}"
    );
    // ATB writes whole buffers, so there may be more bytes than the shape needs.
    ensure!(len >= desc.bytes(), "it has {len} bytes of data, but a {desc} needs {}", desc.bytes());
    Ok((desc, payload_start + offset))
}
