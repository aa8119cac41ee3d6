# What a pool runs: Tensorferry without Airflow. Build it from the repository's root:
#
#   docker build -f docker/worker.Dockerfile --build-arg ACCELERATOR=tpu -t tensorferry-worker .

# Any image whose python3 is 3.11 or later, and has venv.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# cpu, cuda or tpu
ARG ACCELERATOR=cpu
# Tensorferry's extras, such as tensorflow.
ARG EXTRAS=""
COPY . /src
RUN case "${ACCELERATOR}" in \
        cpu) jax=jax ;; \
        cuda) jax="jax[cuda12]" ;; \
        tpu) jax="jax[tpu]" ;; \
        *) echo "ACCELERATOR must be cpu, cuda or tpu, not ${ACCELERATOR}" >&2; exit 1 ;; \
    esac \
    && python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --constraint /src/constraints.txt "${jax}" "/src${EXTRAS:+[$EXTRAS]}"

FROM ${BASE}
RUN useradd --uid 10001 --create-home worker
COPY --from=build /opt/venv /opt/venv
# GKE mounts the GPU's driver under /usr/local/nvidia.
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# A number, so that Kubernetes can tell that it is not root.
USER 10001
WORKDIR /home/worker
ENTRYPOINT ["tensorferry"]
CMD ["--help"]
