import zipfile


def rezip(path, change=lambda name, data: data, added=()):
    """Change the records of an archive, and give each the CRC that fits it."""
    with zipfile.ZipFile(path) as archive:
        records = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (*records.items(), *((f"{path.stem}/{name}", data) for name, data in added)):
            archive.writestr(name, data)


def in_code(old, new):
    return lambda name, data: data.replace(old, new) if name.endswith(".py") else data


def damage(data, draw):
    """Change a few bytes, words or lines."""
    for _ in range(draw.choice((1, 1, 2, 4))):
        separator = draw.choice((b"", b" ", b"\n", b","))
        parts = data.split(separator) if separator else [data[at : at + 1] for at in range(len(data))]
        at, other = (draw.randrange(len(parts) or 1) for _ in range(2))
        parts[at : at + 1] = draw.choice(
            ([], parts[other : other + 1], [bytes([draw.randrange(256)])], parts[at:other])
        )
        data = separator.join(parts)
    return data
