# MODELS=/path/to/models docker compose -f docker/compose.yaml run --rm --user "$(id -u):$(id -g)" ci build-all plan.toml
x-common: &common
  platform: linux/amd64
  volumes:
    - ${MODELS:?set MODELS to the folder with your models}:/work
    - cache:/cache
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  ci:
    <<: *common
    image: trtready:ci
    build: { context: .., dockerfile: docker/Dockerfile, target: ci }

  gpu:
    <<: *common
    image: trtready:gpu
    build: { context: .., dockerfile: docker/Dockerfile, target: gpu }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, count: all, capabilities: [gpu] }

volumes:
  cache:
