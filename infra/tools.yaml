# What `make test-services` installs in .tools: an S3 server, and the linters for this directory and the workflow.
dependencies:
  - actionlint=1.7
  - docker-compose=5
  - seaweedfs=4.18
  - trivy=0.70
