//! The functions that a Rust source file declares. Programs cannot tell us: the linker drops those that nothing calls.

use quote::ToTokens;
use syn::visit::{self, Visit};
use testimpact_schemas::Digest;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFunction {
    /// With the modules and the type that it is in, within this file.
    pub name: String,
    pub lines: std::ops::RangeInclusive<u32>,
    /// Of its signature and body, without comments or layout.
    pub tokens: Digest,
    pub is_test_code: bool,
    /// It can take effect without ever being called, being `const` or always inlined.
    pub may_vanish: bool,
}

#[derive(Default)]
pub struct Outline {
    pub functions: Vec<SourceFunction>,
    /// The modules that it declares for tests only, and that are in files of their own.
    pub test_modules: Vec<String>,
    scope: Vec<String>,
    in_test_code: bool,
}

impl Outline {
    /// `None` if the text is not a whole Rust file, as one for `include!` need not be.
    pub fn of(source: &str) -> Option<Outline> {
        let mut outline = Outline::default();
        let file = syn::parse_file(source).ok()?;
        outline.within(None, &file.attrs, |outline| outline.visit_file(&file));
        proc_macro2::extra::invalidate_current_thread_spans();
        Some(outline)
    }

    fn within(&mut self, name: Option<String>, attributes: &[syn::Attribute], visit: impl FnOnce(&mut Outline)) {
        let (depth, was_test_code) = (self.scope.len(), self.in_test_code);
        self.scope.extend(name);
        self.in_test_code |= attributes.iter().any(marks_test_code);
        visit(self);
        self.scope.truncate(depth);
        self.in_test_code = was_test_code;
    }

    fn function(&mut self, attributes: &[syn::Attribute], signature: &syn::Signature, body: &syn::Block) {
        self.within(Some(signature.ident.to_string()), attributes, |outline| {
            let always_inlined = attributes.iter().any(|it| {
                it.path().is_ident("inline") && it.meta.require_list().is_ok_and(|it| it.tokens.to_string() == "always")
            });
            outline.functions.push(SourceFunction {
                name: outline.scope.join("::"),
                lines: signature.fn_token.span.start().line as u32..=body.brace_token.span.close().end().line as u32,
                tokens: Digest::of(format!("{} {}", signature.to_token_stream(), body.to_token_stream())),
                is_test_code: outline.in_test_code,
                may_vanish: always_inlined || signature.constness.is_some(),
            });
            outline.visit_block(body);
        });
    }
}

/// `#[test]`, `#[tokio::test]`, `#[bench]`, `#[cfg(test)]` or `#[cfg(all(test, unix))]`.
fn marks_test_code(attribute: &syn::Attribute) -> bool {
    let condition = attribute
        .meta
        .require_list()
        .ok()
        .filter(|list| list.path.is_ident("cfg"))
        .map(|list| list.tokens.to_string().replace(' ', ""));
    condition.is_some_and(|it| {
        it == "test" || it.starts_with("all(test,") || (it.starts_with("all(") && it.ends_with(",test)"))
    }) || attribute.path().segments.last().is_some_and(|last| last.ident == "test" || last.ident == "bench")
}

impl Visit<'_> for Outline {
    fn visit_item_mod(&mut self, module: &syn::ItemMod) {
        self.within(Some(module.ident.to_string()), &module.attrs, |outline| {
            if outline.in_test_code && module.content.is_none() {
                outline.test_modules.push(outline.scope.join("/"));
            }
            visit::visit_item_mod(outline, module);
        });
    }

    fn visit_item_impl(&mut self, block: &syn::ItemImpl) {
        let name = block.self_ty.to_token_stream().to_string().replace(' ', "");
        self.within(Some(name), &block.attrs, |outline| visit::visit_item_impl(outline, block));
    }

    fn visit_item_trait(&mut self, block: &syn::ItemTrait) {
        self.within(Some(block.ident.to_string()), &block.attrs, |outline| visit::visit_item_trait(outline, block));
    }

    fn visit_item_fn(&mut self, function: &syn::ItemFn) {
        self.function(&function.attrs, &function.sig, &function.block);
    }

    fn visit_impl_item_fn(&mut self, function: &syn::ImplItemFn) {
        self.function(&function.attrs, &function.sig, &function.block);
    }

    fn visit_trait_item_fn(&mut self, function: &syn::TraitItemFn) {
        function.default.iter().for_each(|body| self.function(&function.attrs, &function.sig, body));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_have_names_lines_and_digests_that_ignore_layout() {
        let outline =
            Outline::of("impl Till {\n fn open() {\n }\n}\n#[cfg(test)]\nmod tests { fn helper() {} mod more; }")
                .unwrap();
        let found: Vec<_> = outline.functions.iter().map(|it| (&*it.name, it.lines.clone(), it.is_test_code)).collect();
        assert_eq!(found, [("Till::open", 2..=3, false), ("tests::helper", 6..=6, true)]);
        assert_eq!(outline.test_modules, ["tests/more"]);
        assert_eq!(
            outline.functions[0].tokens,
            Outline::of("/// Opens.\nfn open() { /* soon */ }").unwrap().functions[0].tokens
        );
    }
}
