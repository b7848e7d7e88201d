"""The comparison is with TensorFlow's own kernels, which are the same on every processor."""

import os

os.environ.update(TF_ENABLE_ONEDNN_OPTS="0", TF_CPP_MIN_LOG_LEVEL="2")
