//! Decides which of a server's earlier activity a test depends on.
//!
//! Time is cut into spells, wherever a test opens or closes. A test gets its own spells, the start-up, and each earlier
//! spell that can have left something which it reads. When in doubt, it gets the credit.

use crate::module::Module;
use crate::session::Footprint;
use crate::stamp::FileStamp;
use roaring::RoaringBitmap;
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};
use testimpact_binary::StateUse;
use testimpact_schemas::{Digest, ModuleKey};

/// How a later test can come to depend on a spell.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Ties {
    variables: BTreeSet<Digest>,
    /// Methods that the server's own loops called. A test that does not call them too may read what they returned.
    returned: BTreeSet<(ModuleKey, u32)>,
}

#[derive(Default)]
pub struct Past {
    uses: FxHashMap<FileStamp, Option<StateUse>>,
    /// What every later test gets.
    lasting: Footprint,
    /// The other spells, merged where their ties are the same.
    tied: BTreeMap<Ties, Footprint>,
    pub everything: Footprint,
}

impl Past {
    fn uses(&mut self, module: &Module) -> Option<&StateUse> {
        self.uses.entry(module.stamp).or_insert_with(|| module.state_use()).as_ref()
    }

    /// Also says whether the spell can have left anything at all.
    fn ties(&mut self, spell: &Footprint) -> (Ties, bool) {
        let (mut ties, mut is_unrestricted) = (Ties::default(), false);
        for (module, ran) in &spell.methods {
            let earlier =
                self.lasting.methods.iter().find(|(other, _)| other.stamp == module.stamp).map(|it| it.1.clone());
            let Some(uses) = self.uses(module) else {
                is_unrestricted = true;
                continue;
            };
            let resident = uses.resident(&earlier.unwrap_or_else(RoaringBitmap::new), ran);
            is_unrestricted |= uses.can_change_anything(ran);
            ties.variables.extend(uses.variables(&(ran | &resident)));
            ties.returned.extend(uses.called_by(&resident, ran).iter().map(|method| (module.key.clone(), method)));
        }
        (ties, is_unrestricted)
    }

    /// `lasts` says that the spell started a program or a thread, wrote a file, or left the server waiting somewhere new.
    pub fn add(&mut self, spell: &Footprint, lasts: bool) {
        self.everything.absorb(spell);
        let (ties, is_unrestricted) = self.ties(spell);
        if lasts || is_unrestricted { &mut self.lasting } else { self.tied.entry(ties).or_default() }.absorb(spell);
    }

    /// A test's own spells, with all that it gets from the past.
    pub fn credit(&mut self, own: &Footprint) -> Footprint {
        let (mut reads, is_unrestricted) = self.ties(own);
        let mut credited = own.clone();
        credited.absorb(&self.lasting);
        let mut others: Vec<_> = self.tied.iter().collect();
        let is_tied = |ties: &Ties, reads: &Ties| {
            !ties.variables.is_disjoint(&reads.variables) || !ties.returned.is_subset(&reads.returned)
        };
        // Code that we cannot see into may read any variable.
        while let Some(index) =
            others.iter().position(|(ties, _)| is_tied(ties, &reads) || (is_unrestricted && !ties.variables.is_empty()))
        {
            let (ties, spell) = others.swap_remove(index);
            reads.variables.extend(&ties.variables);
            credited.absorb(spell);
        }
        credited
    }
}
