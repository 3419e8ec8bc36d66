from tests import software_gpu

# The WebGPU plug-in looks for devices once, when the first test lists the backends.
software_gpu.use()
