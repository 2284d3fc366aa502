# ruff: noqa: F821
import os

import lit.formats

config.name = "fly-torch"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = lit_config.params["output"]
config.environment = os.environ | {"PATH": lit_config.params["tools"]}
