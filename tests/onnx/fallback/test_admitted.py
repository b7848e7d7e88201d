"""Compares every form in the table of `onnx.reference` with ONNX Runtime.

ONNX Runtime computes in the example's own types, whichever type weldnn is given. An operator that
it lacks, it runs as the standard's function, or as spelled out here.
"""

import itertools
import re
import zlib
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import pytest
from onnx import helper

import weldnn
from tests.onnx.fallback.differential import (
    BATCH,
    NEWEST_IN_RUNTIME,
    assert_same,
    code_of,
    emptied,
    fallback_results,
    floats,
    load,
    model_of,
    texts,
    with_nan,
    without_batch,
)
from tests.onnx.fallback.examples import EXAMPLES
from tests.onnx_models import session
from weldnn.onnx.fallback.admitted import ADMITTED
from weldnn.onnx.fallback.ml import ML_OPERATORS
from weldnn.onnx.fallback.own import OWN_OPERATORS
from weldnn.onnx.operators.registry import TRANSLATIONS
from weldnn.onnx.read.nodes import attribute_value
from weldnn.onnx.read.tensors import element_type

FIRST_WITHOUT_KERNELS = 27
OTHER_SPREAD_OF_NAN = {"GridSample", "GRU", "LRN", "LSTM", "RNN", "RoiAlign"}
"""ONNX Runtime drops, spreads or refuses NaN in these, so weldnn's kernels say what is due."""


def schema_of(node, version):
    return onnx.defs.get_schema(node.op_type, version, node.domain)


def paired(names, formals):
    """The last formal input or output may be variadic."""
    return zip(names, [*formals, *formals[-1:] * len(names)], strict=False)


def examples_of(operator, version):
    """Those that the schema of this version allows."""
    return [
        found
        for found in EXAMPLES
        if found.node.op_type == operator
        and {a.name for a in found.node.attribute} <= {*schema_of(found.node, version).attributes}
    ]


def with_defaults(node, version):
    schema = schema_of(node, version)
    defaults = (a.default_value for a in schema.attributes.values() if a.default_value.type)
    return {entry.name: entry for entry in (*defaults, *node.attribute)}


def in_runtime(case, version, feeds):
    if case.spelled:
        return session(model_of(case.spelled, feeds, 21, case.node.output))
    schema = schema_of(case.node, version)
    if (
        version < FIRST_WITHOUT_KERNELS
        or not schema.has_context_dependent_function + schema.has_function
    ):
        return session(model_of([case.node], feeds, version))
    call = helper.make_node(case.node.op_type, case.node.input, case.node.output, domain="standard")
    call.attribute.extend(with_defaults(case.node, version).values())
    types = {n: helper.make_tensor_type_proto(code_of(x.dtype), x.shape) for n, x in feeds.items()}
    function = onnx.FunctionProto.FromString(
        schema.function_body.SerializeToString()
        if schema.has_function
        else schema.get_context_dependent_function(
            call.SerializeToString(),
            [types.get(name, onnx.TypeProto()).SerializeToString() for name in call.input],
        )
    )
    function.domain, function.opset_import[0].version = "standard", NEWEST_IN_RUNTIME
    model = model_of([call], feeds, 1)
    model.opset_import[0].version = NEWEST_IN_RUNTIME
    for value in model.graph.input:
        value.type.CopyFrom(types[value.name])
    model.functions.append(function)
    return session(onnx.inliner.inline_local_functions(model))


def retyped(x, dtype):
    """Strings and complex numbers keep the order of small whole numbers, and their zero."""
    if dtype == np.object_:
        return np.array(texts("", "a", "ab", "é")[x.astype(int)], object)
    return (x * (1 + 2j) if dtype.kind == "c" else x).astype(dtype)


def typings(case, version):
    """The inputs of each type variable, with each type in which they fall back."""
    operator, schema = case.node.op_type, schema_of(case.node, version)
    needs = TRANSLATIONS[operator].needs() if operator in TRANSLATIONS else itertools.repeat(None)
    inputs = [*zip(paired(case.node.input, schema.inputs), needs, strict=False)]
    for variable in dict.fromkeys(formal.type_str for (name, formal), _ in inputs if name):
        own = [
            (name, formal, need)
            for (name, formal), need in inputs
            if name and formal.type_str == variable
        ]
        for text in sorted(own[0][1].types):
            dtype = element_type(onnx.TensorProto.DataType.Value(text[7:-1].upper()))
            is_refused = operator in ADMITTED and dtype not in ADMITTED[operator].types
            has_kernel = own[0][2] and own[0][2].takes(dtype)
            is_senseless = (operator, dtype) == ("Col2Im", object)
            if not (is_refused or has_kernel or is_senseless):
                yield [name for name, *_ in own], dtype


def expected_of(case, runtime, feeds):
    if case.node.op_type != "Unique":
        return runtime.run(None, feeds)
    # ONNX Runtime's search loses its way at NaN, which NumPy takes for the largest number.
    y, *others = runtime.run(None, {n: np.nan_to_num(x, nan=np.inf) for n, x in feeds.items()})
    return [np.where(y == np.inf, np.nan, y), *others]


def expected_when_empty(case, runtime):
    """ONNX Runtime fails on many an empty batch, but its results for a full one say what is due."""
    results = runtime.run(None, case.feeds)
    if case.node.op_type != "Unique" and all(BATCH in y.shape for y in results):
        return [*map(emptied, results)]
    if case.node.op_type.endswith("Loss"):
        is_sum = any(entry.s == b"sum" for entry in case.node.attribute)
        return [np.array(0 if is_sum else np.nan, np.float32), *map(emptied, results[1:])]
    return runtime.run(None, without_batch(case.feeds))


def check(case, version):
    node, schema = case.node, schema_of(case.node, version)
    runtime = in_runtime(case, version, case.feeds)
    inputs, outputs = [*paired(node.input, schema.inputs)], [*paired(node.output, schema.outputs)]
    for names, dtype in typings(case, version):
        changed = {formal.type_str for name, formal in inputs if name in names}
        if node.op_type == "LinearAttention" and "past" not in node.input:
            changed.add("S")  # its state then has the type of its values

        def typed(feeds):
            return feeds | {name: retyped(feeds[name], dtype) for name in names}  # noqa: B023

        ours = load(model_of([node], typed(case.feeds), version))
        trials = [(without_batch(case.feeds), expected_when_empty(case, runtime))]
        for feeds in case.feeds, *(with_nan(case.feeds) if dtype.kind == "f" else ()):
            rounded = {
                n: x.astype(feeds[n].dtype)
                for n, x in typed(feeds).items()
                if x.dtype.kind not in "cO"
            }
            oracle = runtime
            if feeds is not case.feeds and node.op_type in OTHER_SPREAD_OF_NAN:
                oracle = load(model_of([node], feeds, version))
            trials.append((feeds, expected_of(case, oracle, feeds | rounded)))
        for feeds, expected in trials:
            found = fallback_results(ours, typed(feeds))
            for y, due, (_, formal) in zip(found, expected, outputs, strict=True):
                if node.op_type in {"DFT", "STFT"}:  # one NaN may leave a part of a bin exact
                    y, due = (
                        np.where(np.isnan(a).any((-2, -1), keepdims=True), np.nan, a)
                        for a in (y, due)
                    )
                assert_same(y, retyped(due, dtype) if formal.type_str in changed else due)


def versions_of(operator):
    if operator in ADMITTED:
        return ADMITTED[operator].versions
    history = onnx.defs.get_all_schemas_with_history()
    known = sorted(schema.since_version for schema in history if schema.name == operator)
    return [version for version in known if version <= 21][-1:] or known[:1]


FORMS = [(name, version) for name, forms in ADMITTED.items() for version in forms.versions]
FORMS.remove(("DequantizePacked", 29))  # see test_packed_weights_match_gguf
OTHERS = {case.node.op_type for case in EXAMPLES} - ADMITTED.keys()


@pytest.mark.parametrize(
    ("operator", "version"),
    FORMS + [(name, version) for name in sorted(OTHERS) for version in versions_of(name)],
)
def test_it_agrees_in_every_type_with_nan_and_on_an_empty_batch(operator, version):
    for case in examples_of(operator, version):
        check(case, version)


@pytest.mark.parametrize(("operator", "version"), FORMS)
def test_the_examples_cover_the_table(operator, version):
    forms, cases = ADMITTED[operator], examples_of(operator, version)
    schema = schema_of(cases[0].node, version)
    assert schema.since_version == version
    for name in forms.attributes.keys() & schema.attributes.keys():
        assert any(name == entry.name for case in cases for entry in case.node.attribute), name
        given = (with_defaults(case.node, version).get(name) for case in cases)
        values = [attribute_value(entry) for entry in given if entry]
        assert all(choice in values for choice in forms.attributes[name] or ()), name
    for index, formal in enumerate(schema.inputs):
        if formal.option == formal.option.Optional:
            assert len({any(case.node.input[index : index + 1]) for case in cases}) == 2, (
                formal.name
            )
    assert max(len(case.node.output) for case in cases) >= len(schema.outputs)


# The elements and bytes of a block, and the checksum of what the package gguf 0.19 makes of two.
GGUF = {
    "q4_0": (32, 18, 0x4052FC7B),
    "q4_1": (32, 20, 0x171FA6CE),
    "q5_0": (32, 22, 0xEA8A2E25),
    "q5_1": (32, 24, 0xB5FAF497),
    "q8_0": (32, 34, 0xDE5C303D),
    "q2_k": (256, 84, 0x26861C71),
    "q3_k": (256, 110, 0x4111A3BC),
    "q4_k": (256, 144, 0xF5D3FB46),
    "q5_k": (256, 176, 0x18BED0D7),
    "q6_k": (256, 210, 0x4C7DA29C),
    "iq2_xxs": (256, 66, 0xD339A7DF),
    "iq2_xs": (256, 74, 0x78DDCCA7),
    "iq3_xxs": (256, 98, 0x1D3B0F70),
    "iq1_s": (256, 50, 0x296724E2),
    "iq4_nl": (32, 18, 0xED7E27EE),
    "iq3_s": (256, 110, 0x54DDB082),
    "iq2_s": (256, 82, 0xE43111B0),
    "iq4_xs": (256, 136, 0xDF2AE7DE),
    "iq1_m": (256, 56, 0x8A0ED159),
    "tq1_0": (256, 54, 0x7D75DDD5),
    "tq2_0": (256, 66, 0x93217650),
    "mxfp4": (32, 17, 0xE23760FC),
    "nvfp4": (64, 36, 0x3C6CF8F9),
}
# For the formats that it lacks, in place of the checksum: the scale's type, the bytes before the
# codes, the bits of a code, and the number that each code stands for.
SIMPLE = {
    "q8_1": (32, 36, "<f2", 4, 8, np.arange(256).astype(np.int8)),
    "q8_k": (256, 292, "<f4", 4, 8, np.arange(256).astype(np.int8)),
    "q1_0": (128, 18, "<f2", 2, 1, np.int8([-1, 1])),
    "q2_0": (64, 18, "<f2", 2, 2, np.int8([-1, 0, 1, 2])),
}


@pytest.mark.parametrize("format_", ADMITTED["DequantizePacked"].attributes["format"])
def test_packed_weights_match_gguf(format_):
    """ONNX Runtime has neither this operator nor a function for it."""
    name = format_.removeprefix("gguf:")
    elements, nbytes, *rest = (GGUF | SIMPLE)[name]
    feeds = {"x": np.random.RandomState(0).randint(0, 256, 2 * nbytes).astype(np.uint8)}

    def dequantized(code):
        options = f'format="{format_}", shape=[2, {elements}], output_dtype={code}'
        model = model_of(f"y = DequantizePacked<{options}>(x)", feeds, 29)
        return fallback_results(load(model), feeds)[0]

    y = dequantized(onnx.TensorProto.FLOAT)
    assert_same(dequantized(onnx.TensorProto.DOUBLE), y.astype(np.float64))
    if name in GGUF:
        assert [zlib.crc32((y + 0).tobytes())] == rest  # the sum turns -0 into 0
        return
    (scale, header, bits, numbers), blocks = rest, feeds["x"].reshape(2, nbytes)
    digits = np.unpackbits(blocks[:, header:], 1, elements * bits, "little")
    codes = digits.reshape(2, elements, bits) @ 2 ** np.arange(bits)
    assert_same(y, blocks[:, :4].copy().view(scale)[:, :1].astype(np.float32) * numbers[codes])


def test_each_operator_has_one_fallback():
    assert not ADMITTED.keys() & {*TRANSLATIONS, *OWN_OPERATORS, *ML_OPERATORS}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"versions": [11]}, "its form of opset 28"),
        ({"attributes": {}}, "sorted=0"),
        ({"attributes": {"sorted": [1]}}, "sorted=0"),
        ({"types": frozenset()}, "float32"),
    ],
)
@pytest.mark.parametrize("source", ["x", "constant"])
def test_what_the_table_lacks_is_refused(change, message, source, monkeypatch):
    monkeypatch.setitem(ADMITTED, "Unique", ADMITTED["Unique"]._replace(**change))
    nodes = f"constant = Constant<value_floats=[1.0]>() y = Unique<sorted=0>({source})"
    with pytest.raises(weldnn.ModelError, match=f"{message} has no kernel, .* not tested"):
        load(model_of(nodes, feeds := {"x": floats(2)}, 28)).run(None, feeds)


def test_the_manual_lists_the_fallbacks():
    manual = (Path(__file__).parents[3] / "docs" / "onnx.md").read_text(encoding="utf-8")
    rows = manual.partition("| Computed by |")[2].splitlines()[3:6]
    for row, operators in zip(rows, (OWN_OPERATORS, ML_OPERATORS, ADMITTED), strict=True):
        assert sorted(re.findall(r"`([A-Z]\w+)`", row)) == sorted(operators)


def test_an_operator_that_the_table_lacks_is_refused_at_load(monkeypatch):
    monkeypatch.delitem(ADMITTED, "Det")
    with pytest.raises(weldnn.ModelError, match=r"\(Det\): it has no kernel and no fallback"):
        load(model_of("y = Det(x)", {"x": floats(2, 2)}, 22))
