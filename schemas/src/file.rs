//! The envelope of every stored file, and the only place that knows bincode. See docs/formats.md.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer};
use std::borrow::Cow;
use std::fs::DirEntry;
use std::io::{self, Write};
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use xxhash_rust::xxh3::xxh3_128;

pub const FORMAT: u32 = 1;
/// No stored file, and no unpacked part of one, may be larger.
pub const SIZE_LIMIT: usize = 1 << 30;
const MAGIC: &[u8; 8] = b"tstimpct";
const HEADER: usize = 16;
const CHECKSUM: usize = 16;

/// A type that fills a file of its own.
pub trait Stored: Serialize + DeserializeOwned {
    const KIND: &'static [u8; 4];
}

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("it has format {0}, and this testimpact reads only format {FORMAT}; upgrade testimpact")]
    Newer(u32),
}

fn damaged(cause: impl ToString) -> FileError {
    FileError::Damaged(cause.to_string())
}

fn layout() -> impl bincode::config::Config {
    bincode::config::standard().with_limit::<SIZE_LIMIT>()
}

pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, layout()).expect("stored types have known lengths")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, FileError> {
    Ok(bincode::serde::decode_from_slice(bytes, layout()).map_err(damaged)?.0)
}

pub(crate) fn decode_borrowed<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    Some(bincode::serde::borrow_decode_from_slice(bytes, layout()).ok()?.0)
}

pub fn seal<T: Stored>(value: &T) -> Vec<u8> {
    let mut bytes = [&MAGIC[..], T::KIND, &FORMAT.to_le_bytes(), &encode(value)].concat();
    bytes.extend(xxh3_128(&bytes).to_le_bytes());
    bytes
}

/// The checksum that a sealed file ends with, once it is verified.
pub fn verify(bytes: &[u8]) -> Result<u128, FileError> {
    if bytes.len() < HEADER + CHECKSUM || !bytes.starts_with(MAGIC) {
        return Err(damaged("it does not start like a testimpact file"));
    }
    let (body, stated) = bytes.split_at(bytes.len() - CHECKSUM);
    let checksum = xxh3_128(body);
    if checksum.to_le_bytes() != stated {
        return Err(damaged("its checksum does not match"));
    }
    match u32::from_le_bytes([body[12], body[13], body[14], body[15]]) {
        FORMAT => Ok(checksum),
        0 => Err(damaged("it states format 0")),
        newer => Err(FileError::Newer(newer)),
    }
}

pub fn unseal<T: Stored>(bytes: &[u8]) -> Result<T, FileError> {
    verify(bytes)?;
    if &bytes[8..12] != T::KIND {
        return Err(damaged("it holds another kind of data than its name says"));
    }
    decode(&bytes[HEADER..bytes.len() - CHECKSUM])
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>, FileError> {
    if std::fs::metadata(path)?.len() > SIZE_LIMIT as u64 {
        return Err(damaged(format!("it is larger than the limit of {SIZE_LIMIT} bytes")));
    }
    Ok(std::fs::read(path)?)
}

pub fn read<T: Stored>(path: &Path) -> Result<T, FileError> {
    unseal(&read_bytes(path)?)
}

/// Whether a file has to outlive a power cut. A cache need not: its checksum exposes a torn one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    Durable,
    Cache,
}

/// The prefix of files that are still being written.
const PARTIAL_PREFIX: &str = ".partial-";

/// Whether it is too old for a running command to have made it.
pub fn is_old(entry: &DirEntry) -> bool {
    let age = entry.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
    age.is_some_and(|age| age > Duration::from_secs(24 * 3600))
}

/// Removes what killed writers have left in `folder`.
pub fn remove_abandoned(folder: &Path) {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let partial = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PARTIAL_PREFIX.as_bytes()));
    partial.filter(is_old).for_each(|entry| _ = std::fs::remove_file(entry.path()));
}

/// Writes by rename, so that a reader sees the whole file or none of it.
pub fn write_bytes(path: &Path, bytes: &[u8], durability: Durability) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let folder = path.parent().unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    let shared = std::fs::Permissions::from_mode(0o666);
    let mut partial = tempfile::Builder::new().prefix(PARTIAL_PREFIX).permissions(shared).tempfile_in(folder)?;
    partial.write_all(bytes)?;
    if durability == Durability::Durable {
        partial.as_file().sync_data()?;
    }
    partial.persist(path)?;
    Ok(())
}

pub fn write<T: Stored>(path: &Path, value: &T, durability: Durability) -> io::Result<()> {
    write_bytes(path, &seal(value), durability)
}

/// A large part of a file, decoded only when somebody asks for it.
#[derive(Clone, Debug, Deserialize)]
#[serde(bound = "")]
pub struct Packed<T> {
    compressed: bool,
    /// Empty for a deferred value, which is encoded whenever it is written.
    #[serde(with = "serde_bytes")]
    bytes: Vec<u8>,
    #[serde(skip)]
    value: OnceLock<Option<Arc<T>>>,
}

fn pack<T: Serialize>(value: &T, compressed: bool) -> Vec<u8> {
    let bytes = encode(value);
    if compressed { zstd::bulk::compress(&bytes, 1).expect("compressing in memory cannot fail") } else { bytes }
}

impl<T: Serialize> Serialize for Packed<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let packed = self.deferred_value().map(|value| pack(&**value, self.compressed));
        (self.compressed, serde_bytes::Bytes::new(packed.as_ref().unwrap_or(&self.bytes))).serialize(serializer)
    }
}

impl<T> Packed<T> {
    fn deferred_value(&self) -> Option<&Arc<T>> {
        self.value.get()?.as_ref().filter(|_| self.bytes.is_empty())
    }
}

impl<T: Serialize + DeserializeOwned> Packed<T> {
    /// For digests, which do not compress.
    pub fn plain(value: &T) -> Packed<T> {
        Packed { compressed: false, bytes: pack(value, false), value: OnceLock::new() }
    }

    pub fn compressed(value: &T) -> Packed<T> {
        Packed::compressed_as(value)
    }

    /// From a borrowed value that encodes as a `T` does.
    pub(crate) fn compressed_as(value: &impl Serialize) -> Packed<T> {
        Packed { compressed: true, bytes: pack(value, true), value: OnceLock::new() }
    }

    /// For a value that is needed sooner than its bytes.
    pub fn deferred(value: T) -> Packed<T> {
        Packed { compressed: false, bytes: Vec::new(), value: Some(Arc::new(value)).into() }
    }

    pub(crate) fn deferred_compressed(value: T) -> Packed<T> {
        Packed { compressed: true, ..Packed::deferred(value) }
    }

    /// Decodes without keeping the result. `None` if the bytes are not a `T`.
    pub fn unpack(&self) -> Option<T> {
        decode(&self.encoded()?).ok()
    }

    /// As [`Packed::unpack`], but shares a value that is at hand.
    pub(crate) fn share(&self) -> Option<Arc<T>> {
        self.value.get().cloned().unwrap_or_else(|| self.unpack().map(Arc::new))
    }

    pub(crate) fn encoded(&self) -> Option<Cow<'_, [u8]>> {
        if let Some(value) = self.deferred_value() {
            return Some(Cow::Owned(encode(&**value)));
        }
        if !self.compressed {
            return Some(Cow::Borrowed(&self.bytes));
        }
        let stated = zstd::zstd_safe::get_frame_content_size(&self.bytes).ok()??;
        zstd::bulk::decompress(&self.bytes, usize::try_from(stated).ok().filter(|&it| it <= SIZE_LIMIT)?)
            .ok()
            .map(Cow::Owned)
    }

    pub fn get(&self) -> Option<&T> {
        self.value.get_or_init(|| self.unpack().map(Arc::new)).as_deref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Note(Vec<u32>);

    impl Stored for Note {
        const KIND: &'static [u8; 4] = b"NOTE";
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_flip_or_cut_is_noticed(numbers: Vec<u32>, at: prop::sample::Index, bit in 0..8u8) {
            let note = Note(numbers);
            let mut bytes = seal(&note);
            prop_assert_eq!(unseal::<Note>(&bytes).unwrap(), note);
            let at = at.index(bytes.len());
            prop_assert!(matches!(unseal::<Note>(&bytes[..at]), Err(FileError::Damaged(_))));
            bytes[at] ^= 1u8 << bit;
            prop_assert!(matches!(unseal::<Note>(&bytes), Err(FileError::Damaged(_))));
        }
    }

    #[test]
    fn a_deferred_value_is_written_like_any_other() {
        let numbers = Vec::from_iter(0..1000u32);
        assert_eq!(encode(&Packed::deferred(numbers.clone())), encode(&Packed::plain(&numbers)));
        assert_eq!(encode(&Packed::deferred_compressed(numbers.clone())), encode(&Packed::compressed(&numbers)));
    }

    #[test]
    fn a_newer_format_is_told_from_damage() {
        let mut bytes = [&MAGIC[..], b"NOTE", &2u32.to_le_bytes()].concat();
        bytes.extend(xxh3_128(&bytes).to_le_bytes());
        assert!(matches!(unseal::<Note>(&bytes), Err(FileError::Newer(2))));
    }
}
