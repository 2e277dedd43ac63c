global:
  checkNewVersion: false
  sendAnonymousUsage: false
log: {level: ERROR, noColor: true}
experimental:
  fastProxy: {}
entryPoints:
  web: {address: "{{.Listen}}"}
providers:
  file: {filename: "{{.Dir}}/traefik-routes.yaml", watch: false}
