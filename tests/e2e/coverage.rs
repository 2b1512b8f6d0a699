//! `coverage`, and the report's page in a real browser.

use crate::support::*;
use serde_json::Value;

fn uncovered(coverage: &Value) -> Vec<String> {
    names(coverage["functions"].as_array().unwrap().iter().filter(|function| function["tests"] == 0))
}

#[test]
fn dropped_functions_count_and_test_code_does_not() {
    let project = Project::copy("calculator");
    project.commit("Start");
    project.ok("run");
    let coverage = project.json("coverage");
    assert_eq!((uncovered(&coverage), &coverage["total"]), (vec!["larger".to_owned(), "negate".to_owned()], &7.into()));
    project.ok("coverage --fail-under 71").says("71.4%");
    project.call("coverage --fail-under 72").exits(1);
    if has("genhtml", "command -v genhtml") {
        project
            .shell("testimpact coverage --format lcov > ../lcov.info && genhtml -o ../html ../lcov.info")
            .exits(0)
            .says("5 of 7 functions");
    }
    project.edit("src/lib.rs", "a * b", "b * a");
    project.edit("src/lib.rs", "    -a", "    0 - a");
    assert_eq!(uncovered(&project.json("coverage")), ["larger", "multiply", "negate"]);
    project.ok("run");
    assert_eq!(names(project.json("coverage --since HEAD")["changed_unreached"].as_array().unwrap()), ["negate"]);
}

#[test]
fn a_c_function_that_was_never_linked_counts() {
    if crate::cmake::has_google() {
        let project = Project::copy("parcels");
        project.ok("run");
        let coverage = project.json("coverage");
        assert_eq!((uncovered(&coverage), &coverage["total"]), (vec!["never_linked()".to_owned()], &4.into()));
    }
}

/// Loads the page with `script` added, and returns what that put in the title.
fn in_browser(project: &Project, page: &str, script: &str) -> String {
    project.write(
        "out/probe.html",
        &page.replace(
            "</body>",
            &format!("<script>document.title = JSON.stringify((() => {{ {script} }})())</script></body>"),
        ),
    );
    let offline = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync";
    let sandbox = if rustix::process::geteuid().is_root() { "--no-sandbox" } else { "" };
    let dom = project.sh(&format!(
        "chromium --headless {offline} {sandbox} --user-data-dir=../browser --dump-dom file://$PWD/out/probe.html"
    ));
    dom.split(['<', '>']).skip_while(|part| *part != "title").nth(1).unwrap().replace("&lt;", "<").replace("&gt;", ">")
}

#[test]
fn the_page_works_and_keeps_markup_as_text() {
    if !has("Chromium", "command -v chromium") {
        return;
    }
    let project = Project::copy("calculator");
    project.commit("Start");
    project.ok("run");
    project.ok("build add '<i>41'");
    project.edit("src/lib.rs", "a * b", "b * a");
    project.commit("#9 </script><img src=x><!--");
    project.ok("report --html out");
    let page = project.read("out/index.html");
    let script = "const one = it => document.querySelector(it);
        one('#recommended input[type=checkbox]').click();
        [...document.querySelectorAll('#methods button')].find(it => it.textContent == 'add').click();
        return [one('#compared').textContent, one('#items td:nth-child(2)').textContent, document.querySelectorAll('img, i').length,
            one('#command').value, one('#tests [role=status]').textContent, document.querySelectorAll('#treemap button').length];";
    let found: Value = serde_json::from_str(&in_browser(&project, &page, script)).unwrap();
    let command = "testimpact reset --config='test' -- 'calculator tests::multiplies'";
    assert_eq!(
        found,
        serde_json::json!(["From <i>41 to the working tree", "#9 </script><img src=x><!--", 0, command, "1–2 of 2", 2])
    );
    project.shell(command).exits(0).says("Reset 1 test");

    // However many tests there are, the page holds the elements of only a few.
    let many: String = (0..100_000).map(|test| format!(r#"["big case_{test}","test","passed","41",""],"#)).collect();
    let script = "const filter = document.querySelector('#pairs input[type=search]'); filter.value = 'case_9999'; filter.oninput();
        return [document.querySelector('#pairs [role=status]').textContent, document.querySelectorAll('*').length < 1000];";
    assert_eq!(
        in_browser(&project, &page.replace("\"plan\":[", &format!("\"plan\":[{many}")), script),
        r#"["1–10 of 11",true]"#
    );
}
