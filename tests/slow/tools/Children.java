public class Children {
    static int descend(int depth) {
        return descend(depth + 1) + 1;
    }

    public static void main(String[] arguments) throws Exception {
        Process child = new ProcessBuilder("sh", "-c", "echo child; exit 3").inheritIO().start();
        System.out.println(child.waitFor());
        try {
            descend(0);
        } catch (StackOverflowError error) { // The JVM learns of it by its own SIGSEGV handler.
            System.out.println("caught");
        }
    }
}
