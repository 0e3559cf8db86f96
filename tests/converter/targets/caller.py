"""caller.py SCRIPT FOLDER [OPTION]...: make the calls in a folder, under the interpreter of a target's runtime."""

import io
import pickle
import runpy
import sys
from pathlib import Path

import numpy as np


def packed(array):
    """numpy's pickles do not cross from version 2 to version 1."""
    np.save(file := io.BytesIO(), np.asarray(array))
    return file.getvalue()


def unpacked(data):
    return np.load(io.BytesIO(data))


def outcome(model, arrays):
    try:
        return list(map(packed, model(*map(unpacked, arrays))))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    script, folder, *options = sys.argv[1:]
    names = runpy.run_path(script)
    if "alarms" in options:  # as a last output, in place of a rejection
        options.remove("alarms")
        names["OUTPUTS"].extend(names["ALARMS"])
        names["ALARMS"].clear()
    model = names["load"](**dict.fromkeys(options, True))
    calls = pickle.loads(Path(folder, "calls.pickle").read_bytes())
    Path(folder, "results.pickle").write_bytes(pickle.dumps([outcome(model, arrays) for arrays in calls]))
