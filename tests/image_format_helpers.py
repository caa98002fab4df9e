"""Test helpers that write the image files that Pillow cannot: 16-bit color, and TIFF with any type of extra band."""

import struct
import zlib


def save_16_bit_color_png(path, values):
    """Write `values` (H, W, 3 or 4) as a 16-bit RGB or RGBA PNG."""

    def encode_chunk(chunk_type, content):
        return (
            struct.pack(">I", len(content)) + chunk_type + content + struct.pack(">I", zlib.crc32(chunk_type + content))
        )

    color_type = 2 if values.shape[2] == 3 else 6
    header = struct.pack(">2I5B", values.shape[1], values.shape[0], 16, color_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in values))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + encode_chunk(b"IHDR", header) + encode_chunk(b"IDAT", rows) + encode_chunk(b"IEND", b"")
    )
    return path


def save_four_band_tiff(path, values, extra_sample=2, is_compressed=False, is_planar=False):
    """Write 8- or 16-bit `values` (H, W, 4). `extra_sample` is 0 (unspecified), 1 (associated alpha) or 2 (alpha)."""
    height, width, _ = values.shape
    planes = values.transpose(2, 0, 1) if is_planar else [values]
    strips = [plane.astype(f"<u{values.itemsize}").tobytes() for plane in planes]
    strips = [zlib.compress(strip) if is_compressed else strip for strip in strips]
    lengths = list(map(len, strips))
    offsets = [8 + sum(lengths[:index]) for index in range(len(strips))]
    tags = {256: [width], 257: [height], 258: [8 * values.itemsize] * 4, 259: [8 if is_compressed else 1], 262: [2]}
    tags |= {273: offsets, 277: [4], 278: [height], 279: lengths, 284: [1 + is_planar], 338: [extra_sample]}
    body, entries = b"".join(strips), b""
    for tag, numbers in tags.items():
        value = numbers[0]
        if len(numbers) > 1:
            value, body = 8 + len(body), body + struct.pack(f"<{len(numbers)}I", *numbers)
        entries += struct.pack("<2H2I", tag, 4, len(numbers), value)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(tags)) + entries + bytes(4)
    )
    return path
