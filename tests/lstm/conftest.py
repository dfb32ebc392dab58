import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "linear"))  # for its streams' and graphs' helpers
