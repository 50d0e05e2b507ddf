"""The names under which tasks receive and produce blobs."""

WORKLOAD_PREFIX = "workload/"  # then the path of one of the files that define the program
PIPELINE_PREFIX = "pipeline/"  # then the path of one of the pipeline's files
DATA_PREFIX = "data/"  # then the path of a .pb file in an ONNX test case

# For `prepare` these two are the user's own NumPy files. Everywhere else they are value files
# (runner/values.py) that hold a tuple with one item for each data set.
INPUTS = "inputs"
EXPECTED = "expected"

ARTIFACT = "artifact"  # a shared library, or a tar of object files
CUDA_KERNELS = "kernels"  # a tar of cubins
OBJECTS = "objects"  # the tar of object files that `link` reads
TRACE_STEPS = "steps"  # gzipped JSON of a list of TraceStep
INTERMEDIATE_VALUES = "values"  # a value file: the names of an ONNX model's values, and their tensors
SUBGRAPH_MODEL = "model"  # an ONNX model
EXPORTED_VALUES = "data"  # a .npz file
