"""The operators. Private: use the names in `warploom.__all__`.

Each package has the public function and its `@op` declaration, a reference in plain PyTorch, and a plan of launches.
"""

from warploom.runtime.versions import require

require("torch")
