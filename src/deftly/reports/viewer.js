// Renders each canvas's points, lines and animated spheres in perspective. Drag to rotate, and scroll to zoom.
for (const canvas of document.querySelectorAll("canvas[data-scene]")) {
  const { points, pointColors, lines, lineColors, sphereCenters, sphereRadii, duration } = JSON.parse(canvas.dataset.scene);
  const context = canvas.getContext("2d");
  let azimuth = 0, elevation = 0.7, zoom = 1, frame = 0;
  const projectPoint = ([x, y, z]) => {
    const right = x * Math.cos(azimuth) - y * Math.sin(azimuth), forward = x * Math.sin(azimuth) + y * Math.cos(azimuth);
    const depth = Math.max(4 + forward * Math.cos(elevation) - z * Math.sin(elevation), 0.1), scale = 2.4 * zoom * canvas.height / depth;
    return [canvas.width / 2 + scale * right, canvas.height / 2 - scale * (z * Math.cos(elevation) + forward * Math.sin(elevation)), depth];
  };
  const renderScene = () => {
    context.clearRect(0, 0, canvas.width, canvas.height);
    for (const [x, y, , color] of points.map((point, i) => [...projectPoint(point), pointColors[i]]).sort((a, b) => b[2] - a[2])) {
      context.fillStyle = color;
      context.fillRect(x - 1.2, y - 1.2, 2.4, 2.4);
    }
    context.lineWidth = 1;
    context.fillStyle = "#6fa3dc";
    context.strokeStyle = "#2c5686";
    for (const [x, y, depth, radius] of sphereCenters[frame].map((center, i) => [...projectPoint(center), sphereRadii[i]]).sort((a, b) => b[2] - a[2])) {
      context.beginPath();
      context.arc(x, y, 2.4 * zoom * canvas.height * radius / depth, 0, 2 * Math.PI);
      context.fill();
      context.stroke();
    }
    context.lineWidth = 2;
    lines.forEach((endpoints, i) => {
      context.strokeStyle = lineColors[i];
      context.beginPath();
      endpoints.forEach((endpoint) => context.lineTo(...projectPoint(endpoint).slice(0, 2)));
      context.stroke();
    });
  };
  canvas.onpointermove = (event) => {
    if (event.buttons) { azimuth += event.movementX / 150; elevation += event.movementY / 150; renderScene(); }
  };
  canvas.onwheel = (event) => { event.preventDefault(); zoom *= Math.exp(-event.deltaY / 600); renderScene(); };
  renderScene();
  if (sphereCenters.length > 1) setInterval(() => { frame = (frame + 1) % sphereCenters.length; renderScene(); }, 1000 * duration / sphereCenters.length);
}
