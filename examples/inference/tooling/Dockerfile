# stagelog puts the pinned id of the base here.
FROM $BASE
COPY inventory /usr/local/bin/
RUN chmod 755 /usr/local/bin/inventory
