# The base brings nvcc and libcudart; TVM's wheels need CUDA 13. It needs the network only if it lacks Python.
ARG BASE_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE_IMAGE} AS system
USER root
RUN command -v python3 || (apt-get update && apt-get install -y --no-install-recommends python3 && apt-get clean)
ENV PATH=/usr/local/cuda/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/cuda/lib64:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM system
ARG PYTHON_VERSION
COPY site /opt/tvmci/lib/python${PYTHON_VERSION}/site-packages
COPY entrypoint.py install.sh /opt/tvmci/
RUN sh /opt/tvmci/install.sh
ENV PATH=/opt/tvmci/bin:$PATH
VOLUME /user
WORKDIR /user
ENTRYPOINT ["/opt/tvmci/bin/python3", "-I", "-S", "/opt/tvmci/entrypoint.py"]
