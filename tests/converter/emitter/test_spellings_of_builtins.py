"""TorchScript's numbers, strings, lists and dicts are almost Python's. The output must behave as the source does."""

import itertools
import math
import random
import re
from typing import Dict, List, Optional  # noqa: F401 (the scripts name them)

import pytest
import torch

import unjit
from tests.op_coverage.trial import convert, difference, reloaded

_FLOATS = [0.0, -0.0, 0.1, 0.5, 1.0, 2.5, 3.5, -0.3, -2.5, 1e15, 1 / 3, math.inf, math.nan]
_STRINGS = ["", "a", "ab", "aaa", "A b  c", " a,b,,c\r\n", "Hello World", "x1y's", "12", "-1.5", "\t\x1c", "É é²", ","]
# By the first letter of a variable's name: its type and its values. `n` is never zero, which would end the process.
VARIABLES = {
    "i": ("int", [0, 1, 2, 3, 7, -1, -2, -7]),
    "n": ("int", [1, 2, 3, 20, -1, -3]),
    "g": ("int", [0, 1, -1, 64, 70, 2**31, 2**62 + 1, 2**63 - 1, -(2**63), 6364136223846793005]),
    "k": ("int", [0, 1, 2, 5, 20]),
    "f": ("float", _FLOATS),
    "c": ("complex", [0j, 1 + 2j, -0.5 - 3j]),
    "b": ("bool", [False, True]),
    "s": ("str", _STRINGS),
    "w": ("str", _STRINGS[1:]),
    "l": ("List[int]", [[], [1], [3, 1, 2, 1], [0, -1]]),
    "r": (
        "List[float]",
        [[], [0.1] * 10, [2.5, -1.0, 0.0], [1.0, 0.5], [math.nan], [2.0, math.nan, 1.0, 0.5], [math.nan, 1.0, 0.5]],
    ),
    "m": ("List[bool]", [[], [True], [True, False]]),
    "v": ("List[str]", [[], ["b", "a", ""], ["é", "z"]]),
    "d": ("Dict[str, int]", [{}, {"ab": 1, "a": 2, "12": 0}]),
    "o": ("Optional[int]", [None, 0, 3]),
    "t": (
        "Tensor",
        [
            torch.tensor(2.5),
            torch.tensor([-3]),
            torch.tensor(True),
            torch.tensor(0.5).double(),
            torch.arange(6.0).view(2, 3),
        ],
    ),
}
_UNARY_MATH = """acos acosh asin asinh atan atanh ceil cos cosh degrees erf erfc exp expm1 fabs floor gamma lgamma log
    log10 log1p radians sin sinh sqrt tan tanh""".split()
_PAIRS = [("i1", "n1"), ("f1", "f2"), ("i1", "f1"), ("f1", "i1"), ("t1.item()", "f1")]
_ASKING = "isalnum isalpha isdecimal isdigit islower isnumeric isprintable isspace istitle isupper".split()
_CHANGING = "capitalize lower upper swapcase title strip lstrip rstrip split rsplit splitlines expandtabs".split()
_SEARCHING = "count find rfind index rindex startswith endswith".split()

# A statement gives its variables afterwards.
GROUPS = {
    "math": [
        *(f"math.{name}({x})" for name in _UNARY_MATH for x in ("i1", "f1", "t1.item()")),
        *(f"math.{name}(f1)" for name in ("isnan", "isinf", "isfinite", "modf", "frexp")),
        *(f"math.{name}({a}, {b})" for name in "atan2 copysign fmod log pow remainder".split() for a, b in _PAIRS),
        *("math.factorial(k1)", "math.gcd(i1, i2)", "math.ldexp(f1, i1)", "torch.sqrt(c1)", "torch.isnan(c1)"),
    ],
    "numbers": [
        *(f"{a} {sign} {b}" for sign in "+ - * / // % ** == != < <= > >=".split() for a, b in _PAIRS),
        *(f"{name}({a}, {b})" for name in ("max", "min") for a, b in _PAIRS),
        *(f"divmod({a}, {b})" for a, b in _PAIRS[:4]),
        *(f"{name}({x})" for name in ("abs", "round", "-", "int", "float") for x in ("i1", "f1", "t1.item()")),
        *(f"{a} {sign} {b}" for sign in "&|^" for a, b in [("i1", "i2"), ("b1", "b2")]),
        *(f"{name}({x})" for name in ("int", "float") for x in ("b1", "s1", "t1")),
        *(f"{name}(i1)" for name in ("bin", "hex", "oct", "bool")),
        *("i1 << k1", "i1 >> k1", "not b1", "bool(f1)", "bool(t1)", "o1 is None", "o1 is not None", "b1 == b2"),
        *("f1 ** 2", "f1 ** 0.5", "2 ** i1", "2.0 ** f1", "t1.numel() ** -0.5", "(-2) ** f1"),
        *("c1 + c2", "c1 * f1", "c1 / c2", "abs(c1)", "complex(f1, i1)", "complex(t1, t2)", "c1 == c2", "-c1"),
        *("[j for j in range(i1, i2, n1)]", "[j for j in range(i1, i2)]", "i1 is i2", "b1 is True"),
    ],
    "overflow": [
        *(f"g1 {sign} g2" for sign in "+ - * << >> & ^".split()),
        *("-g1", "abs(g1)", "g1 + 1", "(g1 * g2 + 7) // 3", "(g1 * g2) % 1000", "(g1 * g2) % 256", "(g1 * 31) & 255"),
        *("(g1 * g2) ^ (g1 >> 3)", "g1 * g2 < 0", "float(g1 * g2)", "sum([g1, g2])", "math.factorial(k1 + 5)"),
        *("t1.numel() * 6364136223846793005", "int(t1) * g1", "t1.item() * g1", "t1 + g1 * g2", "l1[: g1 + 1]"),
    ],
    "NaN": [
        *("[f1].count(f1)", "f1 in [f1]", "[f1, 1.0].index(1.0)", "[f1] != [f1]", "r1.remove(f1)", "r1.sort()"),
        *("r1.sort(reverse=True)", "sorted([(f1, 1), (f2, 2), (f1, 0)])", "f1 in {f1: 1}"),
        *("[t1 * f1].count(t1)", "max(r1, r2)"),
    ],
    "strings": [
        *(f"s1.{name}()" for name in (*_ASKING, *_CHANGING)),
        *(f"s1.{name}(w1{more})" for name in _SEARCHING for more in ("", ", i1", ", i1, i2")),
        *(f"s1.{name}(w1)" for name in "strip lstrip rstrip split rsplit partition rpartition".split()),
        *(f"s1.{name}({x})" for name in ("strip", "split", "startswith", "endswith") for x in ("','", "'a'")),
        *(f"s1.{name}(k1{more})" for name in ("center", "ljust", "rjust") for more in ("", ", '*'")),
        *("s1.split(w1, i1)", "s1.rsplit(w1, i1)", "s1.replace(w1, s2)", "s1.replace(w1, s2, i1)", "s1.zfill(k1)"),
        *("s1.join(v1)", "s1 + s2", "s1 == s2", "s1 < s2", "s1 in s2", "len(s1)", "s1[i1]", "s1[i1:i2]", "list(s1)"),
        *("ord(s1)", "chr(k1 * 10)", "s1.splitlines(True)", "[len(j) for j in s1]", "s1[::2]"),
    ],
    "formatting": [
        *(f"{how}({x})" for how in ("str", "'<{}>'.format") for x in "i1 b1 s1 l1 m1 o1 t1.shape t1.device".split()),
        *("'{} {x} {}'.format(i1, s1)", "'{}'.format(i1, i2)", "'\"{}\\n'.format(i1)"),
        *("'%d %s' % (i1, s1)", "'%d%%' % i1"),
    ],
    "lists": [
        *(f"{name}({x})" for name in "len list sorted max min any all sum".split() for x in ("l1", "r1", "m1")),
        *(f"{x}.{name}({y})" for name in ("count", "index") for x, y in [("l1", "i1"), ("r1", "f1"), ("v1", "s1")]),
        *("l1 + l2", "l1 * i1", "i1 * l1", "l1 == l2", "r1 == r1", "v1 != v2", "i1 in l1", "f1 in r1", "s1 in v1"),
        *("l1[i1]", "l1[i1:i2]", "l1[i1:i2:n1]", "l1[::-1]", "l1.copy()", "max(l1, l2)", "sorted(v1)", "any(v1)"),
        *("l1.pop()", "l1.pop(i1)", "l1.append(i1)", "l1.extend(l2)", "l1.insert(i1, i2)", "l1.remove(i1)"),
        *("l1.reverse()", "l1.clear()", "l1.sort()", "l1.sort(reverse=True)", "v1.sort()", "(i1, i2)[k1]"),
        *(
            "l1[i1] = i2",
            "del l1[i1]",
            "l1 += l2",
            "l1 *= i1",
            "torch.Size(l1)",
            "torch.broadcast_shapes([k1, 1], [k2])",
        ),
    ],
    "dicts": [
        *(f"d1.{name}()" for name in ("keys", "values", "items", "copy", "popitem", "clear")),
        *("d1.get(s1)", "d1.get(s1, i1)", "d1.pop(s1)", "d1.pop(s1, i1)", "d1.setdefault(s1, i1)", "d1.update(d2)"),
        *("d1[s1]", "s1 in d1", "len(d1)", "dict(d1)", "dict([(s1, i1)])", "dict()", "d1[s1] = i1", "del d1[s1]"),
    ],
    "tensors": [
        *(f"t1.{name}" for name in "shape ndim is_cuda is_cpu is_sparse is_sparse_csr requires_grad itemsize".split()),
        *(f"t1.{name}()" for name in "size stride dim numel element_size is_contiguous is_floating_point cpu".split()),
        *("t1.dtype == torch.float32", "t1.dtype in [torch.int64, torch.bool]", "t1.device.type", "t1.device.index"),
        *("t1.device == torch.device('cpu')", "t1.layout == torch.strided", "t1.size() == l1", "t1.size()[1:] + l1"),
        *(
            "torch.tensor(l1)",
            "torch.tensor(r1)",
            "torch.tensor(m1)",
            "torch.tensor(f1)",
            "torch.tensor(c1)",
            "len(t1)",
        ),
        *("torch.as_tensor(r1)", "torch.as_tensor(f1)", "torch.tensor([l1, l1])", "t1.item()", "abs(t1)", "t1 ** i1"),
        *("torch.tensor(f1, dtype=torch.float64)", "torch.full([2], t1.item())", "f1 / t1", "f1 - t1", "f1 ** t1"),
        *("t1.to(torch.result_type(t1, f1))", "t1.to(torch.promote_types(t1.dtype, t2.dtype))"),
        *("torch.tensor([f1 / 3, 0.1], dtype=torch.float64)", "torch.as_tensor([[f1 / 3]], dtype=torch.float64)"),
        *("torch.tensor([0.1], dtype=torch.float64) * f1", "torch.tensor([0.1, f1])"),
        *("torch.as_tensor(l1)", "torch.as_tensor(m1)", "torch.as_tensor(f1, dtype=t1.dtype)", "torch.tensor(i1)"),
        *("torch.einsum(t1, [0, 1], [1])", "torch.is_autocast_enabled()"),
        *("torch.is_grad_enabled()", "torch.jit.is_scripting()", "int(t1.dtype)"),
        *("t1[0] = f1", "t1[t1 > 0] = i1", "t1[l1]", "t1 %= n1", "t1 **= k1", "t1.copy_(f1)"),
    ],
}


def variables_of(code):
    return sorted(set(re.findall(r"\b[a-z]\d\b", code)))


def script_of(codes, name="case{}"):
    script = torch.jit.script(type("Builtins", (torch.nn.Module,), {})())
    for index, code in enumerate(codes):
        names = variables_of(code)
        parameters = "".join(f", {name}: {VARIABLES[name[0]][0]}" for name in names)
        is_statement = re.search(r"^del | [-+*/%]*= ", code)
        body = f"{code}\n  return ({', '.join(names)},)" if is_statement else f"return ({code}, {', '.join(names)})"
        script.define(f"def {name.format(index)}(self{parameters}):\n  {body}\n")
    if name != "forward":
        script.define("def forward(self):\n  return 0\n")
    return script


def run(method, args):
    with torch.jit.optimized_execution(False):
        return method(
            *(arg.clone() if torch.is_tensor(arg) else getattr(arg, "copy", lambda a=arg: a)() for arg in args)
        )


def fault_of(code, source, generated):
    grid = list(itertools.product(*(VARIABLES[name[0]][1] for name in variables_of(code))))
    compared = 0
    for args in random.Random(0).sample(grid, min(len(grid), 400)):
        try:
            expected = run(source, args)
        except (RuntimeError, ValueError, IndexError, torch.jit.Error):
            continue
        try:
            got = run(generated, args)
        except (ArithmeticError, ValueError) as error:
            # Python raises where C++ goes on with an infinity, a NaN or part of a character. See docs/ops.md.
            if re.search(r"inf|nan|\d{18}|É|\\x", repr((args, expected))) or "domain" in str(error):
                continue
            got = error
        except Exception as error:
            got = error
        if fault := difference(got, expected):
            return f"{code} with {args}: {fault} {got if isinstance(got, Exception) else ''}"
        compared += 1
    return None if compared else f"{code} never ran"


@pytest.mark.parametrize("group", GROUPS)
def test_builtins_behave_as_in_the_source(group):
    script = script_of(GROUPS[group])
    source, (model, _) = reloaded(script), convert(script, ())
    faults = [
        fault_of(code, getattr(source, f"case{index}"), getattr(model, f"case{index}"))
        for index, code in enumerate(GROUPS[group])
    ]
    assert not any(faults), "\n".join(filter(None, faults))


@pytest.mark.parametrize(
    "code", ["str(f1)", "'{}'.format(v1)", "str(t1.dtype)", "str(t1.layout)", "'%s' % f1", "s1.format(i1)", "hash(s1)"]
)
def test_text_that_python_would_write_differently_is_refused(code):
    with pytest.raises(unjit.UnsupportedError, match="in the model"):
        convert(script_of([code], "forward"), ())


def complain(fine: bool, message: str) -> None:
    if not fine:
        raise ValueError("bad: " + message)


def test_but_not_where_only_its_emptiness_counts():
    def function(x):
        reason = ""
        reasons: List[str] = []
        if x.dtype != torch.float32:
            reason = f"{x.dtype} is slow"
            reasons.append(reason)
        if len(reasons) > 0:
            print(", ".join(reasons))
        return x * 2 if len(reason) > 0 else x

    model, _ = convert(torch.jit.script(function), (torch.ones(1),))
    assert (model(torch.ones(1)).item(), model(torch.ones(1).double()).item()) == (1, 2)


def test_but_not_in_a_message():
    def function(x, limit: float):
        complain(bool(x.max() < limit), f"{x.dtype} above {limit}")
        return x

    model, _ = convert(torch.jit.script(function), (torch.zeros(1), 1.0))
    with pytest.raises(ValueError, match=r"bad: torch\.float32 above 1\.0"):
        model(torch.ones(1), 1.0)
