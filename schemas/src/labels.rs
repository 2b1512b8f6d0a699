//! What people call the methods of a table, and where their sources are.

use crate::file::{Packed, decode_borrowed};
use crate::{Place, Root};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::borrow::Cow;

/// Where a name lies in its [`Labels`]. The default is no name.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct NameSpan {
    start: u32,
    length: u32,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Label<Name = NameSpan> {
    pub name: Name,
    /// An index into [`Labels::files`].
    pub file: Option<u32>,
    pub line: u32,
}

/// A method as it is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Described<'a> {
    pub file: Option<&'a Place>,
    pub line: u32,
    pub name: &'a str,
}

/// One label for each method of a table, in the same order. The instances of a generic function can share their name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Labels {
    #[serde(with = "serde_bytes")]
    names: Vec<u8>,
    pub files: Vec<Place>,
    pub labels: Vec<Label>,
}

/// Labels as stored files have them: the files, then each label with its name spelt out.
type Spelt<Name> = (Vec<Place>, Vec<Label<Name>>);

impl Labels {
    pub fn add_name(&mut self, name: &str) -> NameSpan {
        self.names.extend_from_slice(name.as_bytes());
        NameSpan { start: (self.names.len() - name.len()) as u32, length: name.len() as u32 }
    }

    fn name(&self, NameSpan { start, length }: NameSpan) -> &[u8] {
        self.names.get(start as usize..start as usize + length as usize).unwrap_or_default()
    }

    /// `None` if the name was not kept.
    pub fn describe(&self, index: usize) -> Option<Described<'_>> {
        let Label { name, file, line } = *self.labels.get(index).filter(|label| label.name.length > 0)?;
        let file = file.and_then(|file| self.files.get(file as usize));
        Some(Described { file, line, name: str::from_utf8(self.name(name)).ok()? })
    }

    pub fn described(&self) -> impl Iterator<Item = Described<'_>> {
        (0..self.labels.len()).filter_map(|index| self.describe(index))
    }

    /// The labels at `indexes`, in that order.
    pub fn select(&self, indexes: &[usize]) -> Labels {
        let labels = indexes.iter().map(|&index| self.labels.get(index).copied().unwrap_or_default()).collect();
        Labels { names: self.names.clone(), files: self.files.clone(), labels }
    }

    pub(crate) fn drop_foreign_names(&mut self) {
        let is_foreign = |label: &&mut Label| {
            label.file.and_then(|file| self.files.get(file as usize)).is_some_and(|file| file.root != Root::Project)
        };
        self.labels.iter_mut().filter(is_foreign).for_each(|label| *label = Label::default());
    }

    pub(crate) fn pack(&self) -> Packed<Spelt<String>> {
        let spell = |&Label { name, file, line }| Label { name: serde_bytes::Bytes::new(self.name(name)), file, line };
        Packed::compressed_as(&(&self.files, self.labels.iter().map(spell).collect::<Vec<_>>()))
    }

    /// The names stay where they were unpacked, as few of them are ever wanted.
    fn unpack(packed: &Packed<Spelt<String>>) -> Option<Labels> {
        let names = packed.encoded()?.into_owned();
        let (files, labels): Spelt<&[u8]> = decode_borrowed(&names)?;
        let locate = |Label { name, file, line }: Label<&[u8]>| {
            let start = (name.as_ptr().addr() - names.as_ptr().addr()) as u32;
            Label { name: NameSpan { start, length: name.len() as u32 }, file, line }
        };
        let labels = labels.into_iter().map(locate).collect();
        Some(Labels { names, files, labels })
    }
}

/// Either is serialised as `Stored`. A cache writes [`PackedLabels::shared`] instead.
#[derive(Clone, Debug)]
pub(crate) enum PackedLabels {
    Stored(Packed<Spelt<String>>),
    Shared(Packed<Labels>),
}

impl PackedLabels {
    pub fn unpack(&self) -> Option<std::sync::Arc<Labels>> {
        match self {
            PackedLabels::Stored(packed) => Labels::unpack(packed).map(Into::into),
            PackedLabels::Shared(packed) => packed.share(),
        }
    }

    pub fn shared(&self) -> Cow<'_, Packed<Labels>> {
        match self {
            PackedLabels::Stored(packed) => Cow::Owned(Packed::compressed(&Labels::unpack(packed).unwrap_or_default())),
            PackedLabels::Shared(packed) => Cow::Borrowed(packed),
        }
    }
}

impl Serialize for PackedLabels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            PackedLabels::Stored(packed) => packed.serialize(serializer),
            PackedLabels::Shared(packed) => packed.share().unwrap_or_default().pack().serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for PackedLabels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<PackedLabels, D::Error> {
        Packed::deserialize(deserializer).map(PackedLabels::Stored)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::file::{decode, encode};

    #[test]
    fn shared_names_are_stored_spelt_out_and_read_back() {
        let mut labels = Labels { files: vec![Place::new(Root::Project, "src/lib.rs")], ..Labels::default() };
        let [sum, map] = ["sum", "Option::map"].map(|name| labels.add_name(name));
        labels.labels = [(map, 3), (sum, 7), (map, 9)].map(|(name, line)| Label { name, file: Some(0), line }).into();
        let stored = encode(&PackedLabels::Shared(Packed::deferred_compressed(labels.clone())));

        let (_, spelt) = decode::<Packed<Spelt<String>>>(&stored).unwrap().unpack().unwrap();
        assert_eq!(Vec::from_iter(spelt.iter().map(|it| &it.name)), ["Option::map", "sum", "Option::map"]);
        let read = decode::<PackedLabels>(&stored).unwrap().unpack().unwrap();
        assert_eq!(Vec::from_iter(read.described()), Vec::from_iter(labels.described()));
    }
}
