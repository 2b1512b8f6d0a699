//! The command line's grammar. Each command's own options are beside the command.

use crate::commands::Command;
use crate::ui::Style;
use clap::{Args, Parser};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use testimpact_harness::{BuildOptions, cargo};
use testimpact_recommender::shard::Shard;
use testimpact_schemas::settings::Seconds;

const EXAMPLES: &str = "\
Examples:
  testimpact run                   Run the tests that your changes can affect
  testimpact run --since main      Run all that this branch can affect
  testimpact why tests::subtracts  See why a test would run or be skipped
  testimpact compare 41            Recommend tests for what changed since build 41
  testimpact collect -- ctest -j8  Record under another runner

Exit codes: 0 passed or nothing to run, 1 a test failed, 2 bad usage or settings, 3 the build failed, 4 any other error";

/// Runs only the Rust, C and C++ tests that a change can affect
#[derive(Parser)]
#[command(name = "testimpact", bin_name = "testimpact", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub style: Style,
}

/// Which build to use.
#[derive(Args, Clone, Debug, Default, PartialEq)]
#[command(next_help_heading = "Configuration")]
pub struct BuildArgs {
    /// Keep separate records under this name (KEY=VALUE is passed to Cargo instead)
    #[arg(long, value_name = "NAME", env = "TESTIMPACT_CONFIG")]
    pub config: Vec<String>,
    /// Use the configuration and build options of the latest run
    #[arg(long)]
    pub last: bool,
    /// CMake's build folder
    #[arg(long, value_name = "DIR", env = "TESTIMPACT_BUILD_DIR")]
    pub build_dir: Option<PathBuf>,
    #[command(flatten)]
    pub cargo: CargoArgs,
}

/// Declares Cargo's options, and how each is passed on.
macro_rules! cargo_options {
    (switches { $($(#[$switch_doc:meta])* $switch:ident),* } lists { $($(#[$list_doc:meta])* $list:ident),* }) => {
        #[derive(Args, Clone, Debug, Default, PartialEq)]
        #[command(next_help_heading = "Cargo")]
        pub struct CargoArgs {
            $($(#[$switch_doc])* #[arg(long)] $switch: bool,)*
            $($(#[$list_doc])* #[arg(long)] $list: Vec<String>,)*
            /// The Cargo.toml to use
            #[arg(long, value_name = "PATH")]
            manifest_path: Option<PathBuf>,
            /// Cargo's build folder
            #[arg(long, value_name = "DIR")]
            target_dir: Option<PathBuf>,
        }

        impl CargoArgs {
            fn arguments(&self) -> Vec<String> {
                let option = |name: &str| format!("--{}", name.replace('_', "-"));
                let mut arguments = Vec::new();
                $(arguments.extend(self.$switch.then(|| option(stringify!($switch))));)*
                $(arguments.extend(self.$list.iter().map(|value| format!("{}={value}", option(stringify!($list)))));)*
                arguments
            }
        }
    };
}

cargo_options! {
    switches {
        /// Test every package of the workspace
        workspace,
        /// Test the library
        lib,
        /// Test all programs
        bins,
        /// Test all examples
        examples,
        /// Test all targets that have `test = true`, without doctests
        tests,
        /// Test all benchmarks
        benches,
        /// Test all targets, without doctests
        all_targets,
        /// Test only the documentation
        doc,
        /// Turn on all features
        all_features,
        /// Turn off the default features
        no_default_features,
        /// Use the release profile
        #[arg(short)]
        release,
        /// Leave Cargo.lock as it is
        locked,
        /// Use no network
        offline,
        /// Both --locked and --offline
        frozen,
        /// Ignore the packages' `rust-version`
        ignore_rust_version
    }
    lists {
        /// Test this package
        #[arg(short, value_name = "SPEC")]
        package,
        /// Leave out this package
        #[arg(value_name = "SPEC")]
        exclude,
        /// Test this program
        #[arg(value_name = "NAME")]
        bin,
        /// Test this example
        #[arg(value_name = "NAME")]
        example,
        /// Test this integration test
        #[arg(value_name = "NAME")]
        test,
        /// Test this benchmark
        #[arg(value_name = "NAME")]
        bench,
        /// Turn on these features
        #[arg(short = 'F')]
        features,
        /// Use this profile
        #[arg(value_name = "NAME")]
        profile,
        /// Build for this target
        #[arg(value_name = "TRIPLE")]
        target
    }
}

impl BuildArgs {
    pub fn options(&self) -> BuildOptions {
        let given = &self.cargo;
        let (overrides, names): (Vec<_>, Vec<_>) =
            self.config.iter().partition(|it| it.contains('=') || it.ends_with(".toml"));
        let switches = [(given.all_features, "all-features"), (given.no_default_features, "no-default-features")];
        let cargo = cargo::Options {
            arguments: given
                .arguments()
                .into_iter()
                .chain(overrides.iter().map(|it| format!("--config={it}")))
                .collect(),
            profile: given.profile.last().cloned().or(given.release.then(|| "release".into())),
            features: given
                .features
                .iter()
                .cloned()
                .chain(switches.iter().filter(|it| it.0).map(|it| it.1.into()))
                .collect(),
            targets: given.target.clone(),
            manifest_path: given.manifest_path.clone(),
            target_dir: given.target_dir.clone(),
            test_arguments: Vec::new(),
        };
        BuildOptions {
            cargo,
            build_dir: self.build_dir.clone(),
            name: names.last().map(|it| it.to_string()),
            ..BuildOptions::default()
        }
    }

    /// Whether the user picked one configuration, for commands that otherwise cover them all.
    pub fn picks_configuration(&self) -> bool {
        let BuildOptions { cargo, build_dir, name, .. } = self.options();
        self.last
            || name.is_some()
            || build_dir.is_some()
            || cargo.profile.is_some()
            || !cargo.features.is_empty()
            || !cargo.targets.is_empty()
    }
}

/// Which tests to consider, and which of those to choose.
#[derive(Args, Clone, Debug, Default)]
pub struct ChoiceArgs {
    /// Only tests whose id contains one of these; they run even if nothing changed
    #[arg(value_name = "FILTER")]
    pub filters: Vec<String>,
    /// With filters, run only the impacted tests among those that match
    #[arg(long)]
    pub impacted: bool,
    /// Choose every test, whatever its records say
    #[arg(long)]
    pub all: bool,
    /// Also choose the tests impacted by everything since the merge base with REV
    #[arg(long, value_name = "REV")]
    pub since: Option<String>,
    /// Only tests of this category: `quick`, a CTest label, or one from testimpact.toml
    #[arg(long, value_name = "NAME", env = "TESTIMPACT_CATEGORY")]
    pub category: Vec<String>,
    /// Only the Kth of N parts of the tests
    #[arg(long, value_name = "K/N", env = "TESTIMPACT_SHARD")]
    pub shard: Option<Shard>,
    /// Balance the shards by these durations, from `select --write-timings`; give every shard the same file
    #[arg(long, value_name = "FILE", requires = "shard")]
    pub timings: Option<PathBuf>,
    /// A test whose outputs are no longer in the store has to run.
    #[arg(skip)]
    pub needs_outputs: bool,
    #[command(flatten)]
    pub remote: RemoteArgs,
    /// For the test programs, as with `cargo test`: --ignored, --include-ignored, --exact, --skip TEXT, ...
    #[arg(last = true, value_name = "ARGS")]
    pub test_arguments: Vec<String>,
    #[command(flatten)]
    pub build: BuildArgs,
}

/// How to run tests.
#[derive(Args, Clone, Debug, Default)]
#[command(next_help_heading = "Running")]
pub struct RunnerArgs {
    /// Run this many tests at once [default: the number of processors]
    #[arg(short, long, value_name = "N", env = "TESTIMPACT_JOBS")]
    pub jobs: Option<NonZeroUsize>,
    /// Stop at the first failure
    #[arg(long)]
    pub fail_fast: bool,
    /// Run on after a failure, as is the default
    #[arg(long, conflicts_with = "fail_fast", hide = true)]
    pub no_fail_fast: bool,
    /// End a test that takes longer than this, and count it as failed
    #[arg(long, value_name = "SECONDS", env = "TESTIMPACT_TIMEOUT")]
    pub timeout: Option<Seconds>,
    /// Say that a test is slow after this long [default: 60]
    #[arg(long, value_name = "SECONDS", env = "TESTIMPACT_SLOW_AFTER")]
    pub slow_after: Option<Seconds>,
    /// Write the results as JUnit XML, with skipped tests and why
    #[arg(long, value_name = "FILE", env = "TESTIMPACT_JUNIT")]
    pub junit: Option<PathBuf>,
    /// Add a Markdown summary to this file, such as $GITHUB_STEP_SUMMARY
    #[arg(long, value_name = "FILE", env = "TESTIMPACT_SUMMARY")]
    pub summary: Option<PathBuf>,
    #[command(flatten)]
    pub label: LabelArg,
}

#[derive(Args, Clone, Debug, Default)]
pub struct LabelArg {
    /// Name this run, so that `import` can join what roles on other machines recorded under the same name
    #[arg(long, value_name = "ID", env = "TESTIMPACT_RUN")]
    pub run: Option<String>,
}

#[derive(Args, Clone, Debug, Default)]
pub struct RemoteArgs {
    /// Where records are shared: a folder, or s3://BUCKET/PREFIX
    #[arg(long, value_name = "URL", env = "TESTIMPACT_REMOTE", hide_env_values = true)]
    pub remote: Option<String>,
    /// Give up on the remote after this long [default: 600 for `push` and `pull`, else 20]
    #[arg(long, value_name = "SECONDS", env = "TESTIMPACT_REMOTE_TIMEOUT")]
    pub remote_timeout: Option<Seconds>,
}
