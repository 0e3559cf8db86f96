"""Make model.nb, for x86, from the program in a folder. It runs under Paddle-Lite's interpreter."""

import sys
from pathlib import Path

from paddlelite import lite

if __name__ == "__main__":
    stem = Path(sys.argv[1], "model")
    optimizer = lite.Opt()
    optimizer.set_model_file(f"{stem}.pdmodel")
    optimizer.set_param_file(f"{stem}.pdiparams")
    optimizer.set_valid_places("x86")
    optimizer.set_model_type("naive_buffer")
    optimizer.set_optimize_out(str(stem))
    optimizer.run()
