# `tvmci image build` fills site/ with a toolchain's packages, so this needs no network.
ARG BASE_IMAGE=python:3.14-slim
FROM ${BASE_IMAGE} AS system
USER root

FROM system
ARG PYTHON_VERSION
COPY site /opt/tvmci/lib/python${PYTHON_VERSION}/site-packages
COPY entrypoint.py install.sh /opt/tvmci/
RUN sh /opt/tvmci/install.sh
ENV PATH=/opt/tvmci/bin:$PATH
VOLUME /user
WORKDIR /user
ENTRYPOINT ["/opt/tvmci/bin/python3", "-I", "-S", "/opt/tvmci/entrypoint.py"]
