import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { ignores: ["api/console/**"], languageOptions: { globals: globals.nodeBuiltin } },
  { files: ["api/console/**/*.js"], languageOptions: { globals: globals.browser } },
];
