# syntax=x
ARG BASE
FROM --platform=a ${BASE:-b} AS one
RUN a \
 b
COPY --from=one <<EOF /f
x
EOF
