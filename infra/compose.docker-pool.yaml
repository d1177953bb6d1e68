# For `schedule.pool: docker`: the worker starts a container for each run. Docker's socket gives it root on the host.
services:
  worker:
    group_add: ["${DOCKER_GROUP:?Set it in .env to the id of the group that owns Docker's socket}"]
    volumes: [/var/run/docker.sock:/var/run/docker.sock]
