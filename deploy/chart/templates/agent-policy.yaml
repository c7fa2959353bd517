# RBAC cannot keep an agent to its own node. Without this, one node's root could start privileged pods on all.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: berth-agent}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, DELETE]}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:berth-agent"
  variables:
    - {name: pod, expression: 'object == null ? oldObject : object'}
    - {name: node, expression: 'request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("-")'}
  validations:
    - message: an agent may create and delete only the MPS pod of its own node
      expression: >-
        variables.pod.spec.?nodeName.orValue("") == variables.node
        && variables.pod.metadata.name.startsWith("berth-mps-")
        && variables.pod.spec.?serviceAccountName.orValue("default") == "default"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: berth-agent}
spec: {policyName: berth-agent, validationActions: [Deny]}
---
# Nor to its own addresses, among which are those of the cluster's Services.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: berth-agent-addresses}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [networking.k8s.io], apiVersions: [v1], resources: [ipaddresses], operations: [CREATE, DELETE]}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:berth-agent"
  variables:
    - {name: parent, expression: '(object == null ? oldObject : object).spec.parentRef'}
    - {name: node, expression: 'request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("-")'}
  validations:
    - message: an agent may create and delete only the IPAddresses of its own node
      expression: variables.parent.resource == "nodes" && variables.parent.name == variables.node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: berth-agent-addresses}
spec: {policyName: berth-agent-addresses, validationActions: [Deny]}
---
# Nor to its own measurements.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: berth-agent-usage}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [berth.dev], apiVersions: ["*"], resources: [gpuusages], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: by-an-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:berth-agent"
  validations:
    - message: an agent may write only the GpuUsage of its own node
      expression: object.metadata.name == request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("-")
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: berth-agent-usage}
spec: {policyName: berth-agent-usage, validationActions: [Deny]}
