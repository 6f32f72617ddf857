"""Our declarations and the simulator's, against the headers that scripts/test downloads."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from devices import SOURCES

ROOT = Path(__file__).parents[1]
VENDORS = {
    "ascend": ("torch_npu/include", "acl/acl.h", "acl.c"),
    "cuda": ("nvidia/cuda_runtime/include", "cuda.h", "cuda.c"),
}
C_TYPES = {"c_char": "char", "c_int": "int", "c_uint": "unsigned", "c_void": "void"}
C_TYPES |= {"c_ulonglong": "unsigned long long", "usize": "size_t", "i32": "int32_t"}
C_TYPES |= {"u8": "uint8_t", "u32": "uint32_t", "u64": "uint64_t", "i64": "int64_t"}
PRELUDE = """
#include <stddef.h>
#define TEXT(x) #x
#define NAME(x) TEXT(x)
__attribute__((error("a constant differs"))) void differs(void);
"""


def c_type(rust, aliases=None):
    """With `aliases`, it is the type that we take the vendor's for."""
    if match := re.fullmatch(r"\*(mut|const) (.+)", rust):
        return f"{c_type(match[2], aliases)} {'const' * (match[1] == 'const')}*"
    if match := re.fullmatch(r"\[(\w+); (\d+)\]", rust):
        return f"typeof({c_type(match[1], aliases)}[{match[2]}])"
    return c_type(aliases[rust], aliases) if rust in (aliases or {}) else C_TYPES.get(rust, rust)


def translate(source):
    """C that compiles only if each declaration of a sys.rs is right."""
    text, aliases, lines = (
        " ".join(re.sub(r"//.*", "", source).split()),
        {},
        [PRELUDE],
    )

    def take(pattern):
        nonlocal text
        found, text = re.findall(pattern, text), re.sub(pattern, "", text)
        return found

    def claim(condition):
        lines.append(f'_Static_assert({condition}, "{condition}");')

    for name, rust in take(r"pub\(crate\) type (\w+) = ([^;]+);"):
        aliases[name] = rust
        claim(f"sizeof({name}) == sizeof({c_type(rust)})")
    for name, value in take(r"pub\(crate\) const (\w+): \w+ = (\w+);"):
        # Some are `static const`, which only the optimiser takes for constants.
        lines.append(f"void check_{name}(void) {{ if ({name} != {int(value, 0)}) differs(); }}")
    for name, body in take(
        r"#\[repr\(C\)\] (?:#\S+(?: \w+[,)\]]+)* )?pub\(crate\) struct (\w+) \{(.*?)\}"
    ):
        fields = re.findall(r"pub\(crate\) (?:r#)?(\w+): ([^,]+),", body)
        assert len(fields) == body.count(":")
        members = "".join(f"{c_type(rust, aliases)} {field}; " for field, rust in fields)
        lines.append(f"typedef struct {{ {members}}} our_{name};")
        aliases[name] = f"our_{name}"
        for measure in "sizeof({})", "_Alignof({})":
            claim(f"{measure.format(name)} == {measure.format(aliases[name])}")
        for field, _ in fields:
            for measure in f"offsetof({{}}, {field})", f"sizeof((({{}} *)0)->{field})":
                claim(f"{measure.format(name)} == {measure.format(aliases[name])}")
    for name, arguments, result in take(r"(\w+)\(([^()]*)\) -> ([\w* ]+);"):
        ours = ", ".join(c_type(each.strip()) for each in arguments.split(",")) or "void"
        claim(f"__builtin_types_compatible_p(typeof({name}), {c_type(result)}({ours}))")
        # The header renames a function that has a newer interface.
        claim(f"sizeof(NAME({name})) == {len(name) + 1}")
    take(
        r"#!\[allow\(.*?\)\]|use std::.*?;|kvferry_hal::library! \{ \w+ \{\s*\} optional \{\s*\} \}"
    )
    assert not text.strip(), "some declarations are not understood"
    return "\n".join(lines)


def complaints(crate, code):
    folder, header, _ = VENDORS[crate]
    headers = os.environ.get("VENDOR_HEADERS") or pytest.fail("run the tests with scripts/test")
    command = [
        "cc",
        "-O",
        "-S",
        "-o-",
        "-Werror",
        "-DVENDORS_HEADER",
        "-D_GNU_SOURCE=",
        f"-I{SOURCES}",
    ]
    command += ["-isystem", f"{headers}/{folder}", "-include", header, "-xc", "-"]
    return subprocess.run(command, input=code, text=True, capture_output=True).stderr


@pytest.mark.parametrize("crate", VENDORS)
def test_declarations_match_the_header(crate):
    assert complaints(crate, translate((ROOT / f"hal-{crate}/src/sys.rs").read_text())) == ""
    assert complaints(crate, (SOURCES / VENDORS[crate][2]).read_text()) == ""


@pytest.mark.parametrize(
    ("crate", "right", "wrong"),
    [
        ("ascend", "507_046", "507_047"),
        (
            "ascend",
            "dstLoc: aclrtMemLocation,\n    pub(crate) srcLoc",
            "srcLoc: aclrtMemLocation, pub(crate) dstLoc",
        ),
        ("ascend", "aclrtStream, i32)", "aclrtStream, u64)"),
        ("cuda", "cuStreamDestroy_v2", "cuStreamDestroy"),
        ("cuda", "CUdeviceptr = c_ulonglong", "CUdeviceptr = c_uint"),
    ],
)
def test_wrong_declaration_is_noticed(crate, right, wrong):
    source = (ROOT / f"hal-{crate}/src/sys.rs").read_text()
    assert right in source and "error" in complaints(crate, translate(source.replace(right, wrong)))
