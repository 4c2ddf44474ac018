"""Every encoding decoded in plain PyTorch, from its specification. Nothing here calls the library's decoders."""

import torch

from matmill._native.layout import parse_layout

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
WHOLE = 2**40
# The rows and columns that share a scale.
BLOCKS = {
    "fp8-tensor": (WHOLE, WHOLE),
    "fp8-row": (1, WHOLE),
    "fp8-group": (1, 128),
    "fp8-block": (128, 128),
    "nvfp4": (1, 16),
    "mxfp4": (1, 32),
    "mxfp8": (1, 32),
}


def nibbles(codes, cols):
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)[..., :cols].long()


def e8m0(codes):
    return torch.where(codes == 255, torch.nan, torch.exp2(codes.double() - 127)).float()


def hadamard():
    signs = [1 if sign == "+" else -1 for sign in "+++-+------+-+--"]
    return torch.tensor([[signs[i] * (-1) ** (i & j).bit_count() / 4 for j in range(16)] for i in range(16)])


def decode(q):
    """In float32, from left to right, on the CPU."""
    if q._transposed:
        return decode(q.mT).mT
    q = q.unpack().detach().cpu()
    layout, (rows, cols) = parse_layout(q._layout), q.shape[-2:]
    height, width = (1, layout.group_size or WHOLE) if q.format == "int4" else BLOCKS[q.format]

    def spread(blocks):
        return blocks[..., torch.arange(rows) // height, :][..., torch.arange(cols) // width]

    if q.format == "int4":
        values = (nibbles(q.codes, cols) - (8 if q.zero_points is None else spread(q.zero_points))).float()
    elif q.format in ("nvfp4", "mxfp4"):
        values = E2M1[nibbles(q.codes, cols)]
    else:
        values = q.codes.float()
    values = values * spread(e8m0(q.scales) if q.format in ("mxfp4", "mxfp8") else q.scales.float())
    if q.format == "nvfp4":
        outer = q.tensor_scale.reshape(*q.shape[:-2], rows if layout.scale_per_row else 1, 1)
        values = values * outer / torch.tensor([float(layout.divisor)])
    return (values.unflatten(-1, (-1, 16)) @ hadamard().T).flatten(-2) if q.rotated else values
