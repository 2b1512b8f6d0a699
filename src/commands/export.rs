use crate::args::BuildArgs;
use crate::exit::{Exit, Usage};
use crate::reporters::junit::xml_text;
use crate::scope::find_test;
use crate::ui;
use crate::workspace::Workspace;
use anyhow::{Result, anyhow};
use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use testimpact_schemas::Stamp;
use testimpact_schemas::impact::{History, Record, TestResult};
use testimpact_schemas::labels::Labels;
use testimpact_schemas::report::{ExportedInput, ExportedMethod, ExportedTest, SCHEMA, Test};
use testimpact_store::Scope;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// One document, on standard output
    Json,
    /// One .testimpact.xml file a test
    Xml,
}

#[derive(clap::Args)]
pub struct Args {
    /// Tests [default: all that have a passing record]
    #[arg(value_name = "TEST")]
    names: Vec<String>,
    /// How to write it
    #[arg(long, value_enum, default_value = "json")]
    format: Format,
    /// The folder for the XML files
    #[arg(short, long, value_name = "DIR", default_value = "testimpact-export")]
    output: PathBuf,
    #[command(flatten)]
    build: BuildArgs,
}

pub fn run(args: &Args) -> Result<Exit> {
    let workspace = Workspace::open(&args.build)?;
    let contents = workspace.load(if args.build.picks_configuration() {
        Scope::One(&workspace.configuration)
    } else {
        Scope::All
    })?;
    let ids = || contents.histories.values().flat_map(|history| history.tests.keys());
    let named = args.names.iter().map(|name| find_test(name, ids())).collect::<Result<Vec<_>, _>>()?;
    let records = || {
        let tests = contents
            .histories
            .iter()
            .flat_map(|(configuration, history)| history.tests.iter().map(move |test| (configuration, history, test)));
        let tests = tests.filter(|(_, _, (id, test))| (named.is_empty() || named.contains(id)) && !test.last_failed());
        tests.filter_map(|(configuration, history, (id, test))| {
            Some((configuration, history, id, test.records().next()?))
        })
    };
    if let Some(id) = named.iter().find(|&&id| !records().any(|record| record.2 == id)) {
        return Err(Usage(format!("{id} has no passing record; run it first")).into());
    }
    // A large suite's data does not fit in memory, so each test is written as it is made.
    let mut labels = HashMap::new();
    let tests = records().map(|(configuration, history, id, (result, record))| {
        let test = Test {
            build: contents.catalog.build_label(result.run),
            ..Test::new(id, result.kind, configuration, Vec::new())
        };
        exported(test, history, result, record, &mut labels)
    });
    if args.format == Format::Json {
        ui::raw(format!(r#"{{"schema":{SCHEMA},"tests":["#));
        for (index, test) in tests.enumerate() {
            ui::raw(format!("{}\n{}", if index == 0 { "" } else { "," }, serde_json::to_string(&test)?));
        }
        ui::raw("]}\n");
        return Ok(Exit::Success);
    }
    let mut files = Vec::new();
    for test in tests {
        let path = args.output.join(file_name(&test.test));
        let written = std::fs::create_dir_all(&args.output).and_then(|()| std::fs::write(&path, xml(&test)?));
        written.map_err(|error| anyhow!("cannot write {}: {error}", path.display()))?;
        files.push(path.display().to_string());
    }
    say!("Wrote {} to {}.", ui::count(files.len(), "file"), args.output.display());
    ui::json(&serde_json::json!({ "schema": SCHEMA, "files": files }));
    Ok(Exit::Success)
}

fn exported(
    test: Test,
    history: &History,
    result: &TestResult,
    record: &Record,
    labels: &mut HashMap<(Stamp, u32), Arc<Labels>>,
) -> ExportedTest {
    let mut exported = ExportedTest { test, methods: Vec::new(), inputs: Vec::new() };
    let Some(tables) = history.tables.get(&result.run) else { return exported };
    if labels.len() > 16 {
        labels.clear();
    }
    for (index, reached, module) in record
        .methods
        .iter()
        .filter_map(|(index, reached)| Some((*index, reached, tables.modules.get(*index as usize)?)))
    {
        let labels = labels.entry((result.run, index)).or_insert_with(|| module.table.labels());
        exported.methods.extend(reached.iter().filter_map(|bit| {
            let (method, label) = (module.table.methods()?.get(bit as usize)?, labels.describe(bit as usize)?);
            let (path, line) = (label.file.map(ToString::to_string), Some(label.line).filter(|&line| line > 0));
            Some(ExportedMethod {
                module: module.key.clone(),
                name: label.name.to_owned(),
                path,
                line,
                digest: method.digest(record.positions).to_string(),
            })
        }));
    }
    exported.methods.sort_by(|a, b| (&a.module, &a.name, a.line).cmp(&(&b.module, &b.name, b.line)));
    let inputs = record.inputs.iter().filter_map(|index| tables.inputs.get()?.get(index as usize));
    exported.inputs = inputs.map(|(input, digest)| ExportedInput::new(input, *digest)).collect();
    exported.inputs.sort_by(|a, b| (&a.kind, &a.name).cmp(&(&b.kind, &b.name)));
    exported
}

fn file_name(test: &Test) -> String {
    crate::baseline::file_stem(&format!("{} {}", test.id, test.configuration)) + ".testimpact.xml"
}

fn xml(exported: &ExportedTest) -> io::Result<Vec<u8>> {
    type Writer = quick_xml::Writer<Vec<u8>>;
    fn element<'a>(
        writer: &'a mut Writer,
        name: &'a str,
        value: &impl serde::Serialize,
    ) -> io::Result<quick_xml::writer::ElementWriter<'a, Vec<u8>>> {
        let fields = serde_json::to_value(value)?;
        let simple = fields.as_object().into_iter().flatten().filter(|(_, value)| !value.is_array());
        Ok(simple.fold(writer.create_element(name), |element, (name, value)| {
            element.with_attribute((
                name.as_str(),
                xml_text(&value.as_str().map_or_else(|| value.to_string(), str::to_owned)).as_str(),
            ))
        }))
    }
    let mut writer = Writer::new_with_indent(b"<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n".to_vec(), b' ', 2);
    element(&mut writer, "testimpact", &serde_json::json!({ "schema": SCHEMA }))?.write_inner_content(|writer| {
        element(writer, "test", &exported.test)?.write_inner_content(|writer| {
            exported
                .methods
                .iter()
                .try_for_each(|method| element(writer, "method", method)?.write_empty().map(drop))?;
            exported.inputs.iter().try_for_each(|input| element(writer, "input", input)?.write_empty().map(drop))
        })?;
        Ok(())
    })?;
    Ok([writer.into_inner(), b"\n".to_vec()].concat())
}
