-- Run by Postgres's image at its first start. Prefect and MLflow each get a database that the other cannot open.
\getenv mlflow MLFLOW_DATABASE_PASSWORD
\getenv prefect PREFECT_DATABASE_PASSWORD
CREATE ROLE mlflow LOGIN PASSWORD :'mlflow';
CREATE ROLE prefect LOGIN PASSWORD :'prefect';
CREATE DATABASE mlflow OWNER mlflow;
CREATE DATABASE prefect OWNER prefect;
REVOKE ALL ON DATABASE mlflow, prefect FROM PUBLIC;
