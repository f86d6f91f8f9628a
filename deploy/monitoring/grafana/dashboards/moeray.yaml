apiVersion: 1
providers:
  - name: moeray
    type: file
    options:
      path: $MOERAY_DASHBOARD
