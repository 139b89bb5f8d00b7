function (name, [words, percent, steps]) {
  // A notebook may show the same result twice, so every copy that has no handlers yet gets them.
  for (const root of document.querySelectorAll(`.${name}:not(.live)`)) {
    root.classList.add("live");
    const [button, slider, label] = root.querySelectorAll("button, input, output");
    let timer = null;

    const show = () => {
      label.textContent = `Step ${steps[slider.value - 1]} of ${steps.at(-1)}`;
      root.querySelectorAll(".text, .grid").forEach((sample, i) => {
        [...sample.children].forEach((cell, place) => {
          const sure = percent[i][slider.value - 1][place];
          cell.textContent = words[i][slider.value - 1][place];
          cell.title = `${sure}%`;
          cell.style.setProperty("--sure", sure);
        });
      });
    };
    const stop = () => {
      clearInterval(timer);
      timer = null;
      button.textContent = "Play";
    };
    slider.oninput = () => { stop(); show(); };
    button.onclick = () => {
      if (timer) return stop();
      if (slider.value === slider.max) slider.value = 1;
      button.textContent = "Pause";
      show();
      timer = setInterval(() => {
        slider.stepUp();
        show();
        if (slider.value === slider.max) stop();
      }, Math.min(400, 6000 / slider.max));
    };
    show();
  }
}
