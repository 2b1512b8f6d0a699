//! What all the observed tests of one run share: the modules' probed code, and facts about other programs.

use crate::inputs::Inputs;
use crate::module::Module;
use crate::stamp::FileStamp;
use rustc_hash::FxHashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};
use testimpact_binary::{Linkage, ProbedCode, Trampolines, hook_getenv, map_file};
use testimpact_harness::ModuleFile;
use testimpact_schemas::ModuleKey;
use testimpact_schemas::input::Salt;
use testimpact_trace::SharedCode;

/// Probed code is kept for later tests up to this many bytes, and of this many modules, as each takes a descriptor.
const KEPT_BYTES: u64 = 256 << 20;
const KEPT_MODULES: usize = 64;

/// What we know of an executable file.
#[derive(Default)]
pub(crate) struct Program {
    pub linkage: Linkage,
    /// For a script, the program that its first line names.
    pub script_interpreter: Option<PathBuf>,
    /// For the C library, its code with a hook on `getenv`.
    pub hook: Option<Arc<SharedCode>>,
}

type Probed = Arc<OnceLock<Option<Arc<SharedCode>>>>;
/// Decides whether a program or library that the build did not report is the project's, and names it.
type Adopt<'a> = Box<dyn Fn(&Path) -> Option<ModuleFile> + Send + Sync + 'a>;

pub struct Observer<'a> {
    pub inputs: &'a Inputs,
    pub salt: Salt,
    trampolines: Trampolines,
    adopt: Option<Adopt<'a>>,
    programs: Mutex<FxHashMap<FileStamp, Arc<Program>>>,
    /// Most recently used last.
    probed: Mutex<Vec<(FileStamp, Probed)>>,
}

fn share(code: ProbedCode) -> Option<Arc<SharedCode>> {
    SharedCode::new(code.layout, |offset, piece| code.read_text(offset, piece), &code.stubs).ok().map(Arc::new)
}

impl<'a> Observer<'a> {
    pub fn new(inputs: &'a Inputs) -> Observer<'a> {
        let (programs, probed) = Default::default();
        Observer { inputs, salt: Salt::fresh(), trampolines: Trampolines::Retiring, adopt: None, programs, probed }
    }

    /// Also takes for modules the programs and libraries that `adopt` names.
    pub fn adopting(self, adopt: Adopt<'a>) -> Observer<'a> {
        Observer { adopt: Some(adopt), ..self }
    }

    pub fn for_servers(self) -> Observer<'a> {
        Observer { trampolines: Trampolines::Lasting, ..self }
    }

    /// The module that the regular file at `path` is.
    pub(crate) fn module(&self, path: &Path, stamp: FileStamp) -> Option<Arc<Module>> {
        let modules = &self.inputs.modules;
        modules.find(stamp).or_else(|| modules.add(self.adopt.as_ref()?(path)?).filter(|module| module.stamp == stamp))
    }

    /// Facts about the regular file at `path`, which has `stamp`.
    pub(crate) fn program(&self, path: &Path, stamp: FileStamp) -> Arc<Program> {
        if let Some(known) = self.programs.lock().ok().and_then(|programs| programs.get(&stamp).cloned()) {
            return known;
        }
        let bytes = File::open(path).and_then(|file| map_file(&file)).ok();
        let bytes = bytes.as_deref().unwrap_or_default();
        let linkage = Linkage::read(bytes).unwrap_or_default();
        let first_line =
            bytes.strip_prefix(b"#!").and_then(|rest| rest[..rest.len().min(256)].split(|&byte| byte == b'\n').next());
        let interpreter =
            first_line.and_then(|line| line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty()));
        let hook = linkage.is_c_library.then(|| share(hook_getenv(bytes)?)).flatten();
        let program =
            Arc::new(Program { linkage, script_interpreter: interpreter.map(|it| OsStr::from_bytes(it).into()), hook });
        self.programs.lock().map_or(program.clone(), |mut programs| programs.entry(stamp).or_insert(program).clone())
    }

    /// Does now what the first start of a module's program would wait for.
    pub(crate) fn prepare_for(&self, module: &ModuleKey) {
        if let Some(module) = self.inputs.modules.get(module).filter(|module| module.collected) {
            self.probed(&module);
        }
    }

    /// A module's probed code. `None` if it has no probes, or they could not be made.
    pub(crate) fn probed(&self, module: &Module) -> Option<Arc<SharedCode>> {
        let slot = {
            let mut probed = self.probed.lock().ok()?;
            let slot = probed
                .iter()
                .position(|it| it.0 == module.stamp)
                .map(|index| probed.remove(index).1)
                .unwrap_or_default();
            let size = |slot: &Probed| slot.get().and_then(Option::as_ref).map_or(0, |code| code.layout.text.length);
            while probed.len() >= KEPT_MODULES
                || (probed.len() > 4 && probed.iter().map(|it| size(&it.1)).sum::<u64>() > KEPT_BYTES)
            {
                probed.remove(0);
            }
            probed.push((module.stamp, slot.clone()));
            slot
        };
        let make = || {
            let file = File::open(&module.path)
                .ok()
                .filter(|file| file.metadata().is_ok_and(|it| FileStamp::new(&it) == module.stamp))?;
            share(module.analysis()?.plan.get()?.probe(&map_file(&file).ok()?, self.trampolines).ok()??)
        };
        slot.get_or_init(make).clone()
    }
}

pub(crate) fn explain_refusal(error: &std::io::Error) -> String {
    let remedy = match rustix::io::Errno::from_io_error(error) {
        Some(rustix::io::Errno::BUSY) => {
            "another seccomp listener already watches this process. Run outside that sandbox or outer testimpact; \
             under WSL2, turn off mirrored networking"
        }
        Some(rustix::io::Errno::INVAL | rustix::io::Errno::NOSYS) => {
            "this needs Linux 5.9 or later, built with CONFIG_SECCOMP_FILTER"
        }
        _ => "a sandbox forbids the seccomp call. Allow it, as Docker's default profile does",
    };
    format!("the kernel refused a seccomp listener ({error}): {remedy}")
}
