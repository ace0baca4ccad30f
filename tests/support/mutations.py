"""Seeded damage to files, for the readers' tests."""

import random
import re

TOKENS = [
    *(b"0", b"-1", b"1", b"3", b"0.5", b"1e308", b"1e999", b"1e-999", b"nan", b"inf", b"true"),
    *(b"2147483646", b"2147483647", b"2147483648", b"1000000000000", b"9" * 30, b"null", b"[]"),
    *(b":", b" ", b"\n", b"\r", b"\t", b"#", b"+", b"-", b"e", b".", b",", b"qid:", b'"', b"{}"),
    *(b"\0", b"\xff", b"\xef\xbb\xbf", b""),
]


def mutants(data: bytes, count: int, seed: int = 0):
    """Copies of `data` with a few bytes, numbers or lines changed, mostly near the start."""
    rng = random.Random(seed)
    for _ in range(count):
        mutant = data
        for _ in range(rng.choice([1, 1, 2, 4])):
            at = int(len(mutant) * rng.random() ** 2)
            head, tail = mutant[:at], mutant[at:]
            line, _, rest = tail.partition(b"\n")
            token = rng.choice(TOKENS)
            number = re.search(rb"[-\d.]+", tail)
            swapped = tail[: number.start()] + token + tail[number.end() :] if number else tail
            flipped = bytes([rng.randrange(256)]) + tail[1:]
            cut, doubled = rest.partition(b"\n")[2], rest.partition(b"\n")[0] + b"\n" + rest
            tails = [b"", token + tail, tail[1:], flipped, swapped, swapped, swapped]
            mutant = head + rng.choice([*tails, line + b"\n" + cut, line + b"\n" + doubled])
        yield mutant
