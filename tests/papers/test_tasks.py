"""Each generator against an answer worked out token by token, in plain Python."""

import re
from collections import Counter, defaultdict

import pytest
import torch

from benchmarks.papers.experiment import UNSCORED, generator
from benchmarks.papers.tasks import EXPERIMENTS, a5, a5_words, addition, code, flipflop, nback, parity


@pytest.fixture
def draw(device):
    def rows(sampler, count):
        inputs, targets = sampler(count, generator(device, "a test"))
        assert len(inputs) == count and inputs.shape == targets.shape
        return list(zip(inputs.tolist(), targets.tolist(), strict=True))

    return rows


def test_parity(draw):
    rows = draw(parity.Parity(3, 40), 50)
    for bits, targets in rows:
        assert targets == [UNSCORED] * 2 + [bits[:n].count(1) % 2 for n in range(3, 41)]
    assert Counter(bit for bits, _ in rows for bit in bits) == pytest.approx({0: 1000, 1: 1000}, rel=0.1)


@pytest.mark.parametrize("ignores", [0.1, 0.8, 0.98])
def test_flip_flop(draw, ignores):
    seen = Counter()
    for tokens, targets in draw(flipflop.FlipFlop(512, ignores), 100):
        assert len(tokens) == 512 and (tokens[0], tokens[-2]) == (flipflop.WRITE, flipflop.READ)
        expected = []
        for instruction, bit in zip(tokens[::2], tokens[1::2], strict=True):
            assert bit in (0, 1)
            if instruction == flipflop.WRITE:
                memory = bit
            if instruction == flipflop.READ:
                assert bit == memory
            expected += [memory if instruction == flipflop.READ else UNSCORED, UNSCORED]
        assert targets == expected
        seen.update(tokens[2:-2:2])
    shares = {flipflop.IGNORE: ignores, flipflop.WRITE: (1 - ignores) / 2, flipflop.READ: (1 - ignores) / 2}
    assert {token: count / seen.total() for token, count in seen.items()} == pytest.approx(shares, rel=0.2)


def test_a5_is_the_group_that_cycles_of_three_generate():
    group, cycles = {(0, 1, 2, 3, 4)}, [(1, 2, 0, 3, 4), (0, 1, 3, 4, 2)]
    for _ in range(60):
        group |= {tuple(cycle[i] for i in element) for element in group for cycle in cycles}
    assert sorted(group) == a5_words.ELEMENTS and len(group) == 60


CYCLES = [(1, 2, 0, 3, 4), (1, 3, 2, 0, 4), (1, 4, 2, 3, 0)]
INVERSES = [tuple(map(cycle.index, range(5))) for cycle in CYCLES]


@pytest.mark.parametrize(
    ("words", "letters"), [(a5_words.Words, a5_words.ELEMENTS), (a5_words.GeneratorWords, CYCLES + INVERSES)]
)
def test_a5_products_follow_five_things_being_moved(draw, words, letters):
    rows = draw(words(20), 100)
    for tokens, targets in rows:
        assert len(tokens) == 21 and (tokens[0], targets[0]) == (a5_words.START, UNSCORED)
        shelf = list("abcde")
        for token, target in zip(tokens[1:], targets[1:], strict=True):
            shelf = [thing for _, thing in sorted(zip(a5_words.ELEMENTS[token], shelf, strict=True))]
            assert a5_words.ELEMENTS[target] == tuple(shelf.index(thing) for thing in "abcde")
    assert {a5_words.ELEMENTS[token] for tokens, _ in rows for token in tokens[1:]} == set(letters)
    assert {targets[-1] for _, targets in draw(words(20), 2000)} == set(range(60))


def test_a5_is_taught_up_to_the_first_mistake():
    targets = torch.tensor([[UNSCORED, 1, 2, 3], [UNSCORED, 1, 0, 3], [UNSCORED, 0, 2, 0]])
    taught = a5.EXPERIMENT.variants[0].taught(torch.eye(4).expand(3, 4, 4), targets)  # answers 0, 1, 2, 3
    assert taught[:, 1:].tolist() == [[1, 2, 3], [1, 0, UNSCORED], [0, UNSCORED, UNSCORED]]


@pytest.mark.parametrize("variant", a5.EXPERIMENT.variants[5:10], ids=lambda variant: variant.layer)
def test_a5_packs_its_words_without_changing_an_answer(variant, device):
    model = variant.build("torch").to(device).double()
    inputs, _ = variant.training(3, generator(device, "a test"))
    torch.testing.assert_close(variant.logits(model, inputs), model(inputs))


def test_the_a5_control_differs_in_its_backend_alone():
    models = []
    for variant in a5.BACKENDS.variants:
        torch.manual_seed(0)
        models.append(variant.build("auto"))
    assert [{block.mixer.backend for block in model.layers} for model in models] == [{"torch"}, {"auto"}]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.parametrize("back", [1, 2, 3, 4])
@pytest.mark.parametrize(("length", "keys", "halvings"), [(768, 32, 0), (768, 32, 4), (4, 1, 0)])
def test_n_back(draw, back, length, keys, halvings):
    used = set()
    for tokens, targets in draw(nback.NBack(back, length, keys, halvings), 40):
        history, expected = defaultdict(list), []
        for key, value in zip(tokens[::2], tokens[1::2], strict=True):
            assert 0 <= key < keys <= value < 2 * keys
            expected += [history[key][-back] if len(history[key]) >= back else UNSCORED, UNSCORED]
            history[key].append(value)
        assert len(tokens) == length and targets == expected
        used.add(len(history))
    assert used == {keys >> times for times in range(halvings + 1)}


@pytest.mark.parametrize(("fewest", "most"), [(1, 1), (1, 10), (20, 20)])
def test_addition(draw, fewest, most):
    sizes = set()
    for tokens, targets in draw(addition.Sums(fewest, most), 1000):
        text = "".join("0123456789+=."[token] for token in tokens)
        a, b, c = re.fullmatch(r"(\d*[1-9])\+(\d*[1-9])=(\d+)\.*", text).groups()
        assert c == str(int(a[::-1]) + int(b[::-1]))[::-1]
        expected = [UNSCORED] * text.index("=") + [*map(int, c), addition.END]
        assert targets == expected + [UNSCORED] * (len(tokens) - len(expected))
        sizes.add((len(a), len(b)))
    assert sizes == {(m, n) for m in range(fewest, most + 1) for n in range(fewest, most + 1)}


def test_the_parts_of_the_code_share_no_byte():
    parts = code.split(torch.arange(1005), block=10, held_out=4)
    assert [len(parts[name]) for name in ("training", "validation", "test")] == [920, 40, 40]
    assert sorted(torch.cat(list(parts.values())).tolist()) == list(range(1000))
    with pytest.raises(ValueError, match="has 159 bytes, and needs 160"):
        code.split(torch.arange(159), block=10, held_out=4)


def test_each_span_of_positions_is_scored_on_the_same_bytes(draw, monkeypatch):
    monkeypatch.setattr(code, "_parts", lambda device: {"test": torch.arange(40, device=device)})
    for window, targets in draw(code.Windows("test", 20), 30):
        assert targets == [(window[0] + i) % 40 for i in range(1, 21)] and window[1:] == targets[:-1]
    rows = draw(code.Windows("test", 20, stride=5), 8)
    for start in range(0, 20, 5):
        assert sorted(byte for _, targets in rows for byte in targets[start : start + 5]) == list(range(40))


def test_a_loop_gives_each_span_the_same_bytes_from_every_block(draw, monkeypatch):
    monkeypatch.setattr(code, "_parts", lambda device: {"test": torch.arange(80, device=device)})
    rows, expected = draw(code.Loop(20, stride=4), 6), [byte for byte in range(80) if byte % 10 < 3]
    assert all(window[1:] == targets[:-1] for window, targets in rows)
    for start in range(0, 20, 4):
        assert sorted(byte for _, targets in rows for byte in targets[start : start + 4]) == expected


def test_randpe_can_draw_every_position_of_the_longest_sum(draw):
    variant = next(variant for variant in addition.LONG.variants if variant.layer == "randpe")
    ((tokens, _),) = draw(variant.tests["40"].draw, 1)
    assert len(tokens) <= variant.model["layer_types"][0]["max_positions"] < 1.1 * len(tokens)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_compared_variants_differ_in_their_layers_alone(name):
    first = {}
    for variant in EXPERIMENTS[name].variants:
        sizes = {key: value for key, value in variant.model.items() if key != "layer_types"}
        rest = sizes, variant.training, variant.validation, variant.tests
        assert first.setdefault(variant.setting, rest) == rest
        assert name == "code" or variant.validation.draw == variant.training
