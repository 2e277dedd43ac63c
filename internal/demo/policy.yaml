attributes:
  customer: {from: headers.X-Customer, show: true}
  plan: {from: customer, lookup: {acme: pro, globex: pro}}
limits:
  api:
    when: {path: /api}
    key: customer
    rate: {by: plan, pro: 250/5s, default: 50/5s}
  hello: {when: {path: /hello}, rate: 3/min}
  backend:
    when: {path: /api/items}
    key: global
    concurrent: adaptive
    mode: shadow # the dashboard's switch overrides it
    queue:
      timeout: 200ms
      fair_by: customer
      priority: {by: customer, greedy-bot: low, default: normal}
      weight: {by: plan, pro: 2, default: 1}
