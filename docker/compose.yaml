# mkdir -p results
# DATA=/path/to/tables RESULTS=$PWD/results docker compose -f docker/compose.yaml run --rm bench [SUITE...]
services:
  bench:
    build:
      context: ..
      dockerfile: docker/bench.Dockerfile
    image: gpuimpute:bench
    # Must be able to write to the results folder.
    user: ${RUN_AS:-1000:1000}
    network_mode: none
    volumes:
      - type: bind
        source: ${DATA:-../examples}
        target: /data
        read_only: true
      - type: bind
        source: ${RESULTS:?set RESULTS to the absolute path of an existing folder}
        target: /results
