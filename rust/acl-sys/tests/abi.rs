//! Our declarations against a table of the vendor's, which is kept beside the checkout.

use std::path::Path;

use ar_acl_sys::{CONSTANTS, Operator, SIGNATURES, Signature};
use serde_json::Value;

const OPERATORS_SOURCE: &str = include_str!("../src/operators.rs");

fn vendor_table() -> Option<Value> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/reference");
    let texts = ["acl-abi.json", "acl-abi-2.json"].map(|x| std::fs::read_to_string(folder.join(x)));
    let [Ok(first), Ok(second)] = texts else {
        // Written past the test harness, which would hide it.
        let note = b"SKIPPED: the table of the vendor's declarations is not beside this checkout\n";
        std::io::Write::write_all(&mut std::io::stderr(), note).unwrap();
        return None;
    };
    let [mut table, mut more] = [first, second].map(|x| serde_json::from_str::<Value>(&x).unwrap());
    table["functions"].as_array_mut().unwrap().append(more["functions"].as_array_mut().unwrap());
    Some(table)
}

/// A Rust type, or a kind of operator parameter, in C and without `const`.
fn in_c(rust: &str) -> String {
    let rust = rust.replace(char::is_whitespace, "");
    if let Some(pointee) = rust.strip_prefix("*mut").or(rust.strip_prefix("*const")) {
        return in_c(pointee) + "*";
    }
    let name = match rust.as_str() {
        "c_void" => "void",
        "c_char" => "char",
        "f32" => "float",
        "usize" => "size_t",
        "i32" => "int32_t",
        "u32" => "uint32_t",
        "i64" | "Int" => "int64_t",
        "u64" => "uint64_t",
        "Int8" => "int8_t",
        "Bool" => "bool",
        "Double" => "double",
        "DataType" => "aclDataType",
        "In" | "Out" | "InOut" | "OptionalIn" | "OptionalOut" => "aclTensor*",
        "Int32" => "int32_t",
        "InList" | "OutList" | "OptionalInList" | "OptionalOutList" => "aclTensorList*",
        "Scalar" => "aclScalar*",
        "IntArray" | "OptionalIntArray" => "aclIntArray*",
        "Text" => "char*",
        vendors => vendors,
    };
    name.to_owned()
}

/// The return type, then each parameter's type and name. `self` is a keyword, so ours is `input`.
fn ours(signature: &Signature, extra: &[(&str, &str)]) -> Vec<String> {
    let params =
        signature.params.iter().chain(extra).map(|(name, ty)| format!("{} {name}", in_c(ty)));
    [in_c(signature.returns)].into_iter().chain(params).collect()
}

fn theirs(table: &Value, name: &str) -> Option<Vec<String>> {
    let function =
        table["functions"].as_array()?.iter().find(|function| function["name"] == name)?;
    let plain = |ty: &Value| match ty.as_str().unwrap() {
        "int" => "int32_t".to_owned(),
        other => other.replace("const", "").replace(' ', ""),
    };
    let params = function["params"].as_array()?.iter().map(|param| {
        let name = param["name"].as_str().unwrap();
        let name = name.replace("opExecutor", "executor");
        format!("{} {}", plain(&param["type"]), if name == "self" { "input" } else { &name })
    });
    Some([plain(&function["returns"])].into_iter().chain(params).collect())
}

#[test]
fn functions_match_the_vendors() {
    let Some(table) = vendor_table() else { return };
    for signature in SIGNATURES {
        assert_eq!(
            Some(ours(signature, &[])),
            theirs(&table, signature.name),
            "{}",
            signature.name
        );
    }
}

#[test]
fn operators_match_the_vendors_or_cite_their_page() {
    let Some(table) = vendor_table() else { return };
    let tail = [("workspaceSize", "*mut u64"), ("executor", "*mut *mut aclOpExecutor")];
    for operator in Operator::ALL {
        let signature = operator.signature();
        let Some(first) = theirs(&table, signature.name) else {
            let page = format!("/docs/{}", operator.name());
            let mut lines = OPERATORS_SOURCE.lines().skip_while(|line| !line.contains(&page));
            let declared =
                lines.nth(1).is_some_and(|next| next.contains(&format!(" {operator:?}(")));
            assert!(declared, "{operator:?} is not in the table and cites no page");
            continue;
        };
        assert_eq!(ours(&signature, &tail), first, "{operator:?}");
        let second = theirs(&table, operator.name()).unwrap();
        let types: Vec<_> = second.iter().map(|param| param.split(' ').next().unwrap()).collect();
        assert_eq!(types, ["aclnnStatus", "void*", "uint64_t", "aclOpExecutor*", "aclrtStream"]);
    }
}

#[test]
fn constants_match_the_vendors() {
    let Some(table) = vendor_table() else { return };
    let enums = table["enums"].as_object().unwrap().values().map(|values| &values["values"]);
    let groups: Vec<_> = enums.chain([&table["constants"]]).collect();
    for &(name, value) in CONSTANTS {
        assert_eq!(groups.iter().find_map(|group| group[name].as_i64()), Some(value), "{name}");
    }
}

#[test]
fn structs_match_the_vendors() {
    use ar_acl_sys::{aclrtBinaryLoadOption as One, aclrtBinaryLoadOptions as All};
    let Some(table) = vendor_table() else { return };
    let theirs = |name: &str| {
        let layout = &table["structs"][name];
        [&layout["size"], &layout["fields"][1]["offset"]].map(|n| n.as_u64().unwrap() as usize)
    };
    assert_eq!(
        theirs("aclrtBinaryLoadOption"),
        [size_of::<One>(), std::mem::offset_of!(One, value)]
    );
    assert_eq!(
        theirs("aclrtBinaryLoadOptions"),
        [size_of::<All>(), std::mem::offset_of!(All, numOpt)]
    );
}
