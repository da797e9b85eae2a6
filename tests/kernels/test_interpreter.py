"""The interpreter's shortcuts give what PyTorch gives, when recorded and when replayed."""

import torch
import triton
import triton.language as tl


@triton.jit
def _then(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@triton.jit
def _kernel(x_pointer, y_pointer, out, live):
    cells = tl.arange(0, 2)[:, None] * 8 + tl.arange(0, 8)[None, :]
    x, y = tl.load(x_pointer + cells), tl.load(y_pointer + cells, cells < live, 1.0)
    tl.store(out + cells, x * x - x * y)
    tl.store(out + 16 + cells, tl.associative_scan((x, y), 1, _then)[1])


def test_new_values_give_new_results(device):
    generator = torch.Generator().manual_seed(0)
    for live in (16, 11, 3):
        x, y = torch.randn(2, 2, 8, generator=generator).to(device)
        out = x.new_empty(2, 2, 8)
        _kernel[(1,)](x, y, out, live)
        y.view(-1)[live:] = 1
        scanned = y.clone()
        for t in range(1, 8):
            scanned[:, t] += scanned[:, t - 1] * x[:, t]
        torch.testing.assert_close(out, torch.stack([x * x - x * y, scanned]))
