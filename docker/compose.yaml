# KERNELGEN_TOKENS=... docker compose -f docker/compose.yaml up --build
name: kernelgen
services:
  kernelgen:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    image: kernelgen
    ports:
      - "8000:8000"
    environment:
      KERNELGEN_TOKENS: ${KERNELGEN_TOKENS:?set it to a long random string}
      KERNELGEN_WRITE_TOKENS: ${KERNELGEN_WRITE_TOKENS:-}
    volumes:
      - cache:/cache
      - keys:/keys
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 30s
volumes:
  cache:
  keys:
