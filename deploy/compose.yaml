# The simulated city through Kafka, Triton and the four workers, with the dashboard on http://127.0.0.1:8050
#   echo "CITYAHEAD_API_TOKEN=$(openssl rand -hex 24)" > deploy/.env    # the page asks for this token
#   docker compose -f deploy/compose.yaml up --build
name: cityahead

x-cityahead: &cityahead
  image: cityahead:0.1.0
  pull_policy: never
  environment: &environment
    CITYAHEAD_BROKERS: kafka:19092
    CITYAHEAD_TRITON: triton:8001
    CITYAHEAD_REPO: /models/repo
    CITYAHEAD_HTTP_PORT: "8080"
  depends_on:
    kafka: {condition: service_healthy}
    triton: {condition: service_healthy}

x-worker: &worker
  <<: *cityahead
  restart: unless-stopped
  stop_grace_period: 30s
  volumes: ["models:/models:ro"]
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz')"]
    start_period: 60s

services:
  kafka:
    image: apache/kafka:4.2.2
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,INSIDE://:19092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INSIDE://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      start_period: 60s

  seed:
    <<: *cityahead
    build: {context: .., dockerfile: deploy/Dockerfile}
    pull_policy: build
    depends_on: {}
    entrypoint: [sh, -c]
    command: ["seed-models && cityahead simulate motion --out /tmp/motion.parquet --lanes /models/lanes.parquet"]
    volumes: ["models:/models"]

  triton:
    image: nvcr.io/nvidia/tritonserver:26.09-py3
    user: "1000:1000"
    init: true  # The health check cannot kill a server that is the container's PID 1.
    restart: unless-stopped
    command:
      - tritonserver
      - --model-repository=/models/repo
      - --model-control-mode=poll
      - --repository-poll-secs=5
      - --strict-readiness=false
      # One ONNX Runtime thread pool for all models. By default each instance gets a thread per host core.
      - --backend-config=onnxruntime,enable-global-threadpool=1
      - --backend-config=onnxruntime,intra_op_thread_count=2
      - --backend-config=onnxruntime,inter_op_thread_count=1
    volumes:
      - models:/models:ro
      - ./k8s/base/triton_liveness.py:/etc/triton-liveness/triton_liveness.py:ro
    depends_on:
      seed: {condition: service_completed_successfully}
    healthcheck:
      # Docker restarts no unhealthy container, so after a hang the check kills this container's processes.
      test:
        - CMD-SHELL
        - >-
          curl --fail --silent http://127.0.0.1:8000/v2/health/ready
          && { python3 /etc/triton-liveness/triton_liveness.py; [ $$? -ne 3 ] || kill -KILL -1; }
      start_period: 120s

  destination: {<<: *worker, command: [run, destination]}
  flow: {<<: *worker, command: [run, flow]}
  sensor: {<<: *worker, command: [run, sensor]}
  motion: {<<: *worker, command: [run, motion, --lanes, /models/lanes.parquet]}

  dashboard:
    <<: *cityahead
    restart: unless-stopped
    environment: {<<: *environment, CITYAHEAD_API_TOKEN: "${CITYAHEAD_API_TOKEN:-}"}
    command: [dashboard, --host, 0.0.0.0, --port, "8050", --lanes, /models/lanes.parquet]
    volumes: ["models:/models:ro"]
    ports: ["127.0.0.1:8050:8050"]

  city:
    <<: *cityahead
    entrypoint: [simulate-city]

  # docker compose -f deploy/compose.yaml run --rm toolbox doctor
  toolbox:
    <<: *cityahead
    profiles: [tools]
    volumes: ["models:/models"]

volumes:
  kafka:
  models:
