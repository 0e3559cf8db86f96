"""Random programs of branches, loops, jumps and writes do the same after conversion."""

import os
import random

import pytest
import torch

NUMBERS, TENSORS = "abc", "xyz"
SEEDS = int(os.environ.get("UNJIT_RANDOM_PROGRAMS", "40"))


class Author:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.loops = 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def fill(self, text):
        for mark, names in (("N", NUMBERS), ("T", TENSORS), ("K", "01235")):
            while mark in text.replace("True", "true"):
                at = text.replace("True", "true").index(mark)
                text = text[:at] + self.pick(*names) + text[at + 1 :]
        return text

    def test(self):
        simple = self.pick("N < N", "N % 2 == 0", "N > K", "N != K", "bool(T.sum() > N)", "len(log) > K", "flag")
        return self.pick(simple, simple, f"not {simple}", f"{simple} and N <= N", f"{simple} or N == K")

    def block(self, depth, in_loop):
        lines = [line for _ in range(self.random.randint(1, 3)) for line in self.statement(depth, in_loop)]
        exits = ["return T + N, N, log", 'raise ValueError("failed")'] + ["break", "continue"] * 2 * in_loop
        return lines + [self.pick(*exits)] * (self.random.random() < 0.35 and depth < 3)

    def nested(self, head, depth, in_loop, first=()):
        return [head, *(f"    {line}" for line in [*first, *self.block(depth - 1, in_loop)])]

    def statement(self, depth, in_loop):
        kind = self.pick("if", "else", "for", "while", "each", "plain", "plain") if depth else "plain"
        self.loops += 1
        i = f"i{self.loops}"
        if kind in ("if", "else"):
            otherwise = self.nested("else:", depth, in_loop) if kind == "else" else []
            return self.nested(f"if {self.test()}:", depth, in_loop) + otherwise
        if kind == "for":
            bounds = self.pick("K", "N % 4", "1, N % 5", "N % 5, 0, -2")
            return self.nested(f"for {i} in range({bounds}):", depth, True, [f"N += {i}"] * self.pick(0, 1))
        if kind == "each":
            return self.nested(f"for {i} in [N, K, N]:", depth, True, [f"N = {i} + N"])
        if kind == "while":
            head = f"while {i} < K{self.pick('', f' and ({self.test()})')}:"
            return [f"{i} = 0", *self.nested(head, depth, True, [f"{i} += 1"])]
        return [
            self.pick(
                "N = (N + N) % 11", "N = N", "N = K", "a, b = b, a", "x, y, z = y, z, x", "N += 1", "flag = N > N",
                "flag = not flag", "T = T", "T = T + T * N", "T = T.flip(0) - 1", "T += 1", "T[0] = T[1]",
                "T.mul_(0.5)", "T = T.add_(1) * T", "T = T * 2 + T.neg_()", "T = T[:]", "log.append(N)", "N = len(log)",
                "N = N if flag else N + 1", "T[1:] += N", "T = T.clone()", "N = int(T[0]) % 7",
            )
        ]  # fmt: skip

    def program(self):
        lines = ["c = 1", "z = x - y", "flag = a > b", "log = [0]"]
        lines += [line for _ in range(3) for line in self.statement(3, False)]
        lines.append("return x + 2 * y + 3 * z, a + 2 * b + 3 * c, log")
        body = "".join(f"    {line}\n" for line in lines).replace("ValueError", "@")
        return "def function(x: Tensor, y: Tensor, a: int, b: int):\n" + self.fill(body).replace("@", "ValueError")


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_keeps_its_behaviour(write, seed):
    text = Author(seed).program()
    print(text)
    unit = torch.jit.CompilationUnit(text)
    x, y = torch.tensor([1.0, -2.0, 3.0]), torch.tensor([0.5, 4.0, -1.0])
    written = write(unit.function, level=("exact", "none")[seed % 2])
    exec(text, python := {"Tensor": torch.Tensor})
    for call in [(x * a, y, a, b) for a in (0, 1, 2, 5) for b in (0, 3, 4)]:
        # TorchScript's interpreter gets a few of these programs wrong: Python is the judge of those.
        written.agree(*call, or_with=python["function"])
