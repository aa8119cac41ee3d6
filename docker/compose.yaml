# For trying the example DAG, not for production:
#
#   docker compose -f docker/compose.yaml up
#
# Open http://localhost:8080, sign in as admin with the password that is printed, and trigger tensorferry_llama.
name: tensorferry
services:
  airflow:
    build:
      context: ..
      dockerfile: docker/airflow.Dockerfile
    command: standalone
    environment:
      AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION: "false"
      AIRFLOW__CORE__LOAD_EXAMPLES: "false"
      AIRFLOW__CORE__TEST_CONNECTION: Enabled
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - state:/opt/airflow
      - ../dags:/opt/airflow/dags:ro
volumes:
  state:
