# Airflow with Tensorferry and all three kinds of pool. Build it from the repository's root:
#
#   docker build -f docker/airflow.Dockerfile -t tensorferry-airflow .

ARG BASE=apache/airflow:slim-3.4.1-python3.11

FROM ${BASE}
COPY --chown=airflow:0 . /tmp/tensorferry
# Naming the base's Airflow keeps pip from replacing it.
RUN pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" "/tmp/tensorferry[kubernetes,ssh]" \
    && rm -r /tmp/tensorferry
